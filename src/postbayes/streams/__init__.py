"""Robust methods for series, in closed form: a Kalman filter, a tracker and a detector of changes."""

from postbayes.streams._changepoints import ChangeDetector, Detection, Segmentation, changepoints
from postbayes.streams._kalman import Estimates, KalmanFilter
from postbayes.streams._track import Track, track

__all__ = [
    "ChangeDetector",
    "Detection",
    "Estimates",
    "KalmanFilter",
    "Segmentation",
    "Track",
    "changepoints",
    "track",
]
