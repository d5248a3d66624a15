"""Fits on executors, and on a Dask cluster of two processes on this machine."""

import json
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from oracles import line, quiet_fit

import postbayes as pb
from postbayes._cli import main
from postbayes._engines.runtime import parallel
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.freezing import freeze
from postbayes._engines.runtime.record import Record
from postbayes._objective.passes import Passes
from postbayes._report import page

pytestmark = pytest.mark.slow
FORMULA = "y ~ scale(x) + soil"


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings) as cluster, Client(cluster, set_as_default=False) as found:
        yield found


def harvest(rows):
    """Sorted, with a level in the last partition only, and every hundredth row an outlier."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": np.sort(rng.normal(size=rows)), "soil": rng.choice(["clay", "sand"], rows)})
    frame.loc[rows - 400 :, "soil"] = "chalk"
    return frame.assign(y=2 * frame.x + rng.normal(size=rows) + 30 * (frame.index % 100 == 0))


@pytest.fixture(scope="module")
def on_one_machine():
    return pb.fit(FORMULA, harvest(50_000), pb.Robust(), seed=0)


def assert_same_draws(first, second, share=0.0):
    assert list(first.draws) == list(second.draws)
    for name, draws in second.draws.items():
        np.testing.assert_allclose(first.draws[name], draws, rtol=0, atol=share * draws.std())


def test_a_dask_frame_gives_the_fit_of_one_machine_and_passes_move_no_rows(
    client, on_one_machine, monkeypatch
):
    one_pass, traffic = Passes.map, []

    def sent():
        return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    def measured(passes, job, *arguments):
        before, answers = sent(), one_pass(passes, job, *arguments)
        traffic.append(sent() - before + len(pickle.dumps((passes.loss, arguments))) * len(passes.rows.parts))
        return answers

    monkeypatch.setattr(Passes, "map", measured)
    posterior = pb.fit(FORMULA, dd.from_pandas(harvest(50_000), 4), pb.Robust(), seed=0, executor=client)

    assert_same_draws(posterior, on_one_machine, 1e-3)
    assert posterior.info["priors"] == on_one_machine.info["priors"]
    assert posterior.weights.index.equals(on_one_machine.weights.index[on_one_machine.weights < 0.1])
    assert set(range(0, 50_000, 100)) <= set(posterior.weights.index)
    count = int((on_one_machine.weights < 0.1).sum())
    section = "".join(page.discounted({"Robust": posterior}))
    assert f"discounted {count} of 50,000 rows" in section
    assert "read its rows in partitions" in section
    # The largest pass sends 128 points to each of four partitions. One partition's rows take 800 kB.
    assert 0 < np.sort(traffic)[-1] < 40_000


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("y ~ x + (1|soil)", {}, "group terms"),
        (FORMULA, {"update": pb.Bootstrap()}, "cannot do Bootstrap"),
        (FORMULA, {"update": pb.Power(pb.rates.SafeBayes())}, "fixed rate or by the sandwich"),
        (FORMULA, {"cluster": "soil"}, "no cluster"),
        (FORMULA, {"frequency": np.ones(1000)}, "a column's name"),
        (FORMULA, {"engine": "nuts"}, 'engine "nuts"'),
    ],
)
def test_a_dask_frame_refuses_what_passes_cannot_do(model, options, reason):
    with pytest.raises(pb.ModelError, match=f"{reason}.*compute"):
        pb.fit(model, dd.from_pandas(harvest(1000), 2), **options)


def test_chains_of_a_users_model_do_not_depend_on_the_executor(client):
    y = np.array([2.1, 3.4, 1.8, 2.9])

    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)

    def fit(executor):
        return quiet_fit(model, {}, engine="nuts", draws=400, executor=executor)

    alone, on_cluster = fit(None), fit(client)
    with ThreadPoolExecutor(3) as threads:
        assert_same_draws(fit(threads), alone)
    assert_same_draws(on_cluster, alone)
    assert on_cluster.info["executor"] == "Client"
    assert alone.draws["mu"].mean() == pytest.approx(y.sum() / 5, abs=0.15)


def test_a_traced_function_may_come_back_in_another_order_but_not_with_other_values():
    parts, order = {"a": np.array([1.0, 2.0]), "b": np.array([5.0, 7.0])}, ["a", "b"]

    def function(x):
        scaled = {name: x * parts[name] for name in order}
        return scaled["a"] - scaled["b"]

    with ThreadPoolExecutor(1) as pool, float64(), parallel.use_executor(pool, Record()):
        frozen = freeze(function, np.zeros(2))
        order.reverse()
        assert parallel.unpack(parallel.pack(frozen))(np.ones(2)).tolist() == [-4, -5]
        parts["b"] = np.array([5.0, 8.0])
        with pytest.raises(pb.ModelError, match="computes something other"):
            parallel.unpack(parallel.pack(frozen))


def test_bootstrap_draws_do_not_depend_on_the_number_of_processes(client):
    def fit(executor):
        return pb.fit(None, line()[["y"]], pb.Bootstrap(), seed=0, executor=executor)

    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        for executor in (pool, client, client.get_executor()):
            posterior = fit(executor)
            assert "executor" in posterior.info
            assert_same_draws(posterior, fit(None))


def test_bags_do_not_depend_on_the_executor(client):
    prior = pb.NormalInverseGamma(0.0, 10.0, 1.0, 1.0)

    def fit(executor):
        return quiet_fit(pb.Regression("y ~ x", priors=prior), line(), pb.Bagged(bags=4), executor=executor)

    assert_same_draws(fit(client), fit(None))


def test_executors_that_cannot_work_are_refused_and_an_idle_one_is_noted(client):
    lock = threading.Lock()

    def model():
        with lock:
            numpyro.sample(
                "y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=np.array([2.1, 3.4, 1.8, 2.9])
            )

    with pytest.raises(pb.ModelError, match=r"cannot be sent.*lock"):
        pb.fit(model, {}, engine="nuts", executor=client)
    with pytest.raises(pb.ModelError, match="executor must be"):
        pb.fit(model, {}, executor=4)
    if "fork" in multiprocessing.get_all_start_methods():
        forking = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork"))
        with forking, pytest.raises(pb.ModelError, match="spawn"):
            pb.fit(model, {}, executor=forking)
    exact = pb.Regression("y ~ x", priors=pb.NormalInverseGamma(0.0, 10.0, 1.0, 1.0))
    assert "not used" in pb.fit(exact, line(), executor=client).info["notes"][-1]


@pytest.mark.usefixtures("unoptimised")
def test_the_command_line_takes_a_scheduler(client, tmp_path, capsys):
    line().to_csv(path := tmp_path / "line.csv", index=False)
    words = ["fit", str(path), "y ~ x", "--update", "bootstrap", "--draws", "200", "--json", "--scheduler"]
    assert main([*words, client.scheduler.address]) == 0
    assert json.loads(capsys.readouterr().out)["info"]["executor"] == "Client"
    assert main([*words, "nonsense://"]) == 2
    assert "No Dask scheduler" in capsys.readouterr().err


def test_a_worker_may_die_in_mid_fit(client, on_one_machine, monkeypatch):
    one_pass, killed = Passes.map, []

    def interrupted(passes, job, *arguments):
        if futures := getattr(passes.rows.parts, "_futures", None) if passes.count == 2 else None:
            holder = client.who_has(futures[:1])[futures[0].key][0]
            killed.append(client.run(os.getpid)[holder])
            os.kill(killed[0], signal.SIGKILL)
        return one_pass(passes, job, *arguments)

    monkeypatch.setattr(Passes, "map", interrupted)
    posterior = pb.fit(FORMULA, dd.from_pandas(harvest(50_000), 4), pb.Robust(), seed=0, executor=client)

    assert len(killed) == 1
    assert_same_draws(posterior, on_one_machine, 1e-3)
