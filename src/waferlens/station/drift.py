"""Drift detection: control limits on a model's mean score and review share, per window of images."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from waferlens.core.result import Result
from waferlens.station.database import Database, get_utc_timestamp

WINDOW_SIZE = 100  # images

# The baseline is a model's first windows, not its latest, so that a slow drift cannot move the limits.
_MIN_BASELINE_WINDOWS = 3
_MAX_BASELINE_WINDOWS = 20
_CONTROL_LIMIT_SIGMAS = 4
_MIN_SCORE_SIGMA = 0.015
_SIGMA_PER_MAD = 1.4826  # standard deviation per median absolute deviation, for a normal distribution


class DriftMonitor:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        # By model identity: the score of each image, and whether it was sent to review.
        self._partial_windows: dict[str, list[tuple[float, bool]]] = defaultdict(list)

    def record_results(self, model_identity: str, results: Iterable[Result]) -> None:
        for result in results:
            if result.score is None:
                continue
            with self._lock:
                window = self._partial_windows[model_identity]
                window.append((result.score, result.verdict == "review"))
                if len(window) < WINDOW_SIZE:
                    continue
                del self._partial_windows[model_identity]
            mean_score, review_share = np.mean(window, axis=0).tolist()
            with self._database.transaction() as connection:
                values = (model_identity, get_utc_timestamp(), mean_score, review_share)
                connection.execute("INSERT INTO windows VALUES (NULL, ?, ?, ?, ?)", values)

    def get_status(self, model_identity: str) -> dict[str, Any]:
        """Compare the latest window with the baseline. `signals` is empty until the baseline has enough windows."""
        signals = self._compute_signals(model_identity)
        is_drifting = any(not signal["low"] <= signal["value"] <= signal["high"] for signal in signals.values())
        return {"drifting": is_drifting, "signals": signals}

    def _compute_signals(self, model_identity: str) -> dict[str, dict[str, float]]:
        query = "SELECT id, score, review_share FROM windows WHERE model = ? ORDER BY id"
        latest_rows = self._database.fetch_rows(f"{query} DESC LIMIT 1", [model_identity])
        if not latest_rows:
            return {}
        latest_window = latest_rows[0]
        first_windows = self._database.fetch_rows(f"{query} LIMIT ?", [model_identity, _MAX_BASELINE_WINDOWS])
        baseline_windows = [window for window in first_windows if window["id"] != latest_window["id"]]
        if len(baseline_windows) < _MIN_BASELINE_WINDOWS:
            return {}

        signals = {}
        for name in ("score", "review_share"):
            values = np.array([window[name] for window in baseline_windows])
            median = float(np.median(values))
            if name == "review_share":  # the binomial standard error, kept above zero at shares of 0 and 1
                min_sigma = math.sqrt((median + 0.01) * (1.01 - median) / WINDOW_SIZE)
            else:
                min_sigma = _MIN_SCORE_SIGMA
            sigma = _SIGMA_PER_MAD * float(np.median(np.abs(values - median)))
            margin = _CONTROL_LIMIT_SIGMAS * max(sigma, min_sigma)
            signals[name] = {
                "value": latest_window[name],
                "low": max(median - margin, 0),
                "high": min(median + margin, 1),
            }
        return signals
