"""Rows with no label: their labels spread from neighbours, and only where that helps."""

import re

import numpy as np
import torch

import processors
from processors.modeling.biencoder.logistic import Problem
from processors.modeling.biencoder.propagation import Pool

from ..support.tickets import SETTINGS, tickets

RNG = np.random.default_rng(0)
