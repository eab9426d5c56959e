"""Subpixel affine registration. It uses a fixed number of windows, so its cost is independent of the image size."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from waferlens.core.arrays import Array, Bools, Floats

_WINDOW_SIZE = 40
_WINDOW_STRIDE = 27  # candidate windows overlap, so that no edge falls between them
_MAX_CANDIDATES_PER_SIDE = 24
_WINDOWS_PER_QUADRANT = 5
_WINDOW_MARGIN = 3  # pixels at the border of a window, which blurring corrupts
_MAX_ITERATIONS = 12
_EDGE_ROUGHNESS = 1.5  # pixels; an edge with a larger displacement gets less weight
# Where the pattern does not constrain the transform, these keep the current shift, and no rotation or scaling.
_DAMPING = 1e-3
_REGULARIZATION = 2e-3 * np.array([0, 0, 1, 1, 1, 1])


@dataclass(frozen=True)
class Registration:
    matrix: Floats  # (2, 3); maps x, y, 1 in the picture to x, y in the reference
    correlation: float  # between the aligned patterns
    gain: float  # reference * gain + offset has the brightness of the picture
    offset: float


def refine_registration(picture: Array, reference: Array, matrix: Floats, tolerance: float) -> Registration:
    """Refine the affine `matrix` by Lucas-Kanade iterations, until a step is smaller than `tolerance` pixels."""
    xs, ys = _select_windows(picture)
    picture_windows = _sample_windows(picture, xs, ys)
    picture_values = _subsample_interior(picture_windows)
    picture_gradients = _compute_gradients(picture_windows)
    center = np.array(picture.shape[::-1]) / 2
    radius = float(center.max())
    normalized_xs = (_subsample_interior(xs) - float(center[0])) / radius
    normalized_ys = (_subsample_interior(ys) - float(center[1])) / radius
    reference_height, reference_width = reference.shape

    previous = None
    for _ in range(_MAX_ITERATIONS):
        warped_xs, warped_ys = (row[0] * xs + row[1] * ys + row[2] for row in matrix.tolist())
        reference_windows = _sample_windows(reference, warped_xs, warped_ys)
        reference_values = _subsample_interior(reference_windows)
        is_valid = _is_in_bounds(warped_xs, reference_width) & _is_in_bounds(warped_ys, reference_height)
        gain, offset = _fit_gain_and_offset(picture_values, reference_values, is_valid)
        # The mean of each window is removed, because the shading of the two images may differ.
        centered_picture = _subtract_window_means(picture_values, is_valid)
        centered_reference = _subtract_window_means(reference_values, is_valid) * gain
        correlation = _compute_cosine_similarity(centered_picture, centered_reference)
        if previous and correlation < previous.correlation - 0.02:  # diverging
            return previous
        previous = Registration(matrix, correlation, gain, offset)

        dx, dy = (picture_gradients + gain * _compute_gradients(reference_windows)) / 2
        residuals = centered_picture - centered_reference
        squared_residuals = residuals**2
        variances = 2 * float(squared_residuals.mean()) + _EDGE_ROUGHNESS**2 * (dx * dx + dy * dy) + 1e-30
        weights = is_valid / (1 + squared_residuals / variances) ** 2
        # (6, pixels): the two shifts, then the four entries of the linear part
        jacobian = np.stack(
            [dx, dy, dx * normalized_xs, dy * normalized_xs, dx * normalized_ys, dy * normalized_ys]
        ).reshape(6, -1)
        deformation = np.append([0, 0], (matrix[:, :2] - np.eye(2)).T * radius)
        step = _solve_step(jacobian, residuals.ravel(), weights.ravel(), deformation)
        linear_step = step[2:].reshape(2, 2).T / radius
        matrix = matrix + np.column_stack([linear_step, step[:2] - linear_step @ center])
        if np.abs(step).max() < tolerance:
            break
    return Registration(matrix, correlation, gain, offset)


def _solve_step(jacobian: Floats, residuals: Floats, weights: Floats, deformation: Floats) -> Floats:
    """Return a damped Gauss-Newton step. `deformation` is the current deviation from a pure translation."""
    weighted_jacobian = jacobian * weights
    hessian = np.einsum("in,jn->ij", weighted_jacobian, jacobian).astype(float)
    scale = hessian[0, 0] + hessian[1, 1] + 1e-12
    gradient = np.einsum("in,n", weighted_jacobian, residuals) - scale * _REGULARIZATION * deformation
    return np.linalg.solve(hessian + np.diag(scale * (_DAMPING + _REGULARIZATION)), gradient)


def _select_windows(picture: Array) -> tuple[Floats, Floats]:
    """Return the pixel x and y, each (windows, size, size), of the highest-contrast windows of each quadrant."""
    rows = _compute_candidate_coordinates(picture.shape[0])
    columns = _compute_candidate_coordinates(picture.shape[1])
    samples = picture[np.ix_(rows[:, 4:-2:3].ravel(), columns[:, 4:-2:3].ravel())].astype(np.float32)
    samples_per_side = samples.shape[1] // len(columns)
    contrasts = samples.reshape(len(rows), -1, len(columns), samples_per_side).std(axis=(1, 3))

    # (quadrants, candidates)
    candidate_indices = np.arange(contrasts.size).reshape(2, len(rows) // 2, 2, -1).swapaxes(1, 2).reshape(4, -1)
    order = np.argsort(-contrasts.ravel()[candidate_indices], axis=1, kind="stable")
    selected_indices = np.take_along_axis(candidate_indices, order[:, :_WINDOWS_PER_QUADRANT], axis=1).ravel()
    row_indices, column_indices = np.divmod(selected_indices, len(columns))
    xs, ys = np.broadcast_arrays(columns[column_indices][:, None], rows[row_indices][:, :, None])
    return xs.astype(np.float32), ys.astype(np.float32)


def _compute_candidate_coordinates(length: int) -> Array:
    """Return the pixel coordinates, (candidates, size), of an even number of windows along an axis of `length`."""
    count = 2 * min(math.ceil(length / _WINDOW_STRIDE / 2), _MAX_CANDIDATES_PER_SIDE // 2)
    starts = np.linspace(0, max(0, length - _WINDOW_SIZE), count).astype(int)
    return np.asarray(np.minimum(starts[:, None] + np.arange(_WINDOW_SIZE), length - 1))


def _sample_windows(pixels: Array, xs: Floats, ys: Floats) -> Floats:
    """Interpolate `pixels` at the coordinates, and blur. The windows are stacked vertically for one OpenCV call."""
    map_x = xs.reshape(-1, _WINDOW_SIZE)
    map_y = ys.reshape(-1, _WINDOW_SIZE)
    stacked = cv2.remap(pixels, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE).astype(np.float32)
    return np.asarray(cv2.GaussianBlur(stacked, (7, 7), 1.3).reshape(xs.shape), np.float32)


def _subsample_interior(windows: Floats, dx: int = 0, dy: int = 0) -> Floats:
    """Return every second pixel inside the margin, offset by `dx` and `dy`, as (windows, pixels)."""
    interior = windows[:, _WINDOW_MARGIN + dy : dy - _WINDOW_MARGIN : 2, _WINDOW_MARGIN + dx : dx - _WINDOW_MARGIN : 2]
    return interior.reshape(len(windows), -1)


def _is_in_bounds(coordinates: Floats, length: int) -> Bools:
    return np.asarray(np.abs(_subsample_interior(coordinates) - length / 2) < length / 2 - 1)


def _compute_gradients(windows: Floats) -> Floats:
    """Return the central differences along x and y, as (2, windows, pixels)."""
    x_differences = _subsample_interior(windows, dx=1) - _subsample_interior(windows, dx=-1)
    y_differences = _subsample_interior(windows, dy=1) - _subsample_interior(windows, dy=-1)
    return np.stack([x_differences, y_differences]) / 2


def _subtract_window_means(values: Floats, is_valid: Bools) -> Floats:
    means = (values * is_valid).sum(axis=1) / np.maximum(is_valid.sum(axis=1), 1).astype(np.float32)
    return np.asarray((values - means[:, None]) * is_valid)


def _compute_cosine_similarity(first: Floats, second: Floats) -> float:
    norm_product = float(np.sqrt((first * first).sum()) * np.sqrt((second * second).sum()))
    return float((first * second).sum()) / max(norm_product, 1e-30)


def _fit_gain_and_offset(picture_values: Floats, reference_values: Floats, is_valid: Bools) -> tuple[float, float]:
    """Fit with iterative reweighting, so that defects have little weight.

    The gain is a ratio of standard deviations because, unlike a regression slope, noise does not bias it towards 0.
    """
    weights = is_valid + np.float32(1e-9)
    for _ in range(3):
        weights /= weights.sum()
        picture_mean = float((weights * picture_values).sum())
        reference_mean = float((weights * reference_values).sum())
        centered_picture = picture_values - picture_mean
        centered_reference = reference_values - reference_mean
        picture_variance = float((weights * centered_picture * centered_picture).sum())
        reference_variance = float((weights * centered_reference * centered_reference).sum())
        gain = (picture_variance / max(reference_variance, 1e-30)) ** 0.5
        squared_errors = (centered_picture - gain * centered_reference) ** 2
        mean_squared_error = float((weights * squared_errors).sum())
        weights = is_valid / (1 + squared_errors / (6 * mean_squared_error + 1e-30)) + np.float32(1e-9)
    return gain, picture_mean - gain * reference_mean
