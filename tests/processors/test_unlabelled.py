"""Rows with no label take their neighbours' label, and only where that helps."""

from functools import partial

import numpy as np
import torch

import processors
from processors.methods.biencoder.logistic import Problem, fit_weights
from processors.methods.biencoder.propagation import Pool

from ..support.tickets import QUICK, tickets

FIT = partial(fit_weights, prior=torch.zeros(2, 17))


def clouds(centres, seed):
    """A point near the axis of each centre."""
    return np.eye(16)[centres] + 0.1 * np.random.default_rng(seed).normal(size=(len(centres), 16))


def problem(vectors, labels=None):
    count, vectors = len(vectors), torch.nn.functional.normalize(torch.tensor(vectors).float())
    targets = np.zeros(2 * count) if labels is None else np.eye(2)[labels].ravel()
    return Problem(vectors, np.arange(count), np.full(count, 2), np.zeros(count, int), np.tile([0, 1], count), targets)


def pseudo_labels(known, truth):
    pool = Pool(problem(clouds(known, 0), known), problem(clouds(truth, 1)))
    assert pool.helps(FIT)
    return pool.pseudo_labelled(np.ones(len(known), bool), FIT).targets.reshape(-1, 2)


def test_labels_spread_within_clusters():
    truth = np.arange(200) % 2
    found = pseudo_labels(np.arange(10) % 2, truth)
    assert found.sum() == 160 and found[np.arange(200), 1 - truth].sum() == 0


def test_an_unbalanced_pool_does_not_swamp_the_rare_option():
    truth = (np.arange(200) < 20).astype(int)
    common, rare = pseudo_labels(np.arange(10) % 2, truth).sum(0)
    assert rare == 16 and common <= 100


def test_neighbours_that_share_only_a_topic_are_not_used():
    def toned(count, seed):
        tones = np.random.default_rng(seed).integers(2, size=count)
        return clouds(np.arange(count) % 15, seed) * (np.arange(16) < 15) + np.outer(
            tones - 0.5, np.eye(16)[15]
        ) / 10, tones

    assert not Pool(problem(*toned(200, 0)), problem(toned(400, 1)[0])).helps(FIT)


def test_train_uses_them(backbone, tmp_path, capsys):
    table = tickets(240).drop(columns="angry")
    table.loc[30:, "team"] = None
    settings = {**QUICK, "questions": {"state": "text", "questions": {"team": "Which team?"}}}
    run = processors.train(table, backbone, tmp_path, **settings)
    assert "Of the 210 rows with no label" in capsys.readouterr().err
    fresh = tickets(30, 500)
    assert run.predictor(fresh[["text"]])["team"].tolist() == fresh["team"].tolist()
