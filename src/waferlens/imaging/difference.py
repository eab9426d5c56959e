"""Statistical significance of the difference between a die and its reference, with noise estimated from the pair."""

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats, Ints, generate_golden_ratio_sequence

_BLUR_SIGMAS = (0.9, 1.7, 4.0)  # each matches defects of about that radius
_MIN_NOISE = 0.025  # the brightness range of the inputs has a length of 2
_MAX_EDGE_ROUGHNESS = 1.5  # pixels
_MAX_NOISE_RATIO = 3.0  # of the noise of a blurred difference to that expected from the pixel noise
_EDGE_TAIL_FACTOR = 2.2  # edge displacements have heavier tails than their variance implies
_STATIC_EDGE_FRACTION = 0.6  # of an edge's variance, from changes in its glow and width instead of its position
_DRIFT_KERNEL_SIZE = (49, 49)
_MIN_CANDIDATE_Z_SCORE = 2.0  # only pixels above it are tested for edge displacement
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_SQUARE_KERNEL = cv2.getStructuringElement(cv2.MORPH_RECT, (3, 3))
_SAMPLE_POSITIONS = generate_golden_ratio_sequence(12_000)


def compute_significance(picture: Floats, reference: Floats) -> tuple[Floats, Floats]:
    """Return each pixel's highest absolute z-score over all blur scales, and its signed difference at the finest."""
    sample_indices = (_SAMPLE_POSITIONS * picture.size).astype(np.int64)
    smooth_reference = _blur_image(reference, 1)
    difference = picture - reference
    difference -= _fit_shading(difference, reference, smooth_reference, sample_indices)
    smooth_difference = _blur_image(difference, 1)
    # The median of the high-frequency residual is insensitive to defects and edges.
    residuals = difference.ravel()[sample_indices] - smooth_difference.ravel()[sample_indices]
    pixel_noise = 1.5 * float(np.median(np.abs(residuals)))
    edge_strength = _compute_edge_strength(reference, sample_indices)
    detrended = difference - _estimate_drift(difference, smooth_difference, smooth_reference, sample_indices)

    blurred_differences = []
    z_scores = []
    for sigma in _BLUR_SIGMAS:
        blurred_difference = _blur_image(detrended if sigma < _BLUR_SIGMAS[-1] else difference, sigma)
        blurred_differences.append(blurred_difference)
        z_scores.append(
            _compute_z_scores(
                blurred_difference,
                _blur_image(reference, sigma),
                _blur_image(edge_strength, sigma),
                sigma,
                pixel_noise,
                sample_indices,
            )
        )
    return np.maximum.reduce(z_scores), blurred_differences[0]


def _compute_z_scores(
    difference: Floats, reference: Floats, edge_strength: Floats, sigma: float, pixel_noise: float, sample_indices: Ints
) -> Floats:
    """Return the absolute z-scores at one scale. The three images are already blurred with `sigma`.

    The variance has three components: a constant, shot noise that grows with the brightness, and edge roughness
    that grows with the squared gradient.
    """
    black_level = float(np.quantile(reference.ravel()[sample_indices], 0.02))
    brightness = np.maximum(reference - black_level, 0) / 2
    min_variance = _MIN_NOISE**2 * sigma
    max_variance = (_MAX_NOISE_RATIO * pixel_noise / sigma) ** 2 + min_variance
    components = np.stack(
        [
            np.ones(len(sample_indices), np.float32),
            brightness.ravel()[sample_indices],
            edge_strength.ravel()[sample_indices],
        ]
    )
    max_coefficients = np.array([max_variance, max_variance, _MAX_EDGE_ROUGHNESS**2], np.float32)
    coefficients = _fit_variance_components(components, difference.ravel()[sample_indices] ** 2, max_coefficients)
    constant, shot_noise, roughness = coefficients.tolist()
    variance = constant + min_variance + shot_noise * brightness + _STATIC_EDGE_FRACTION * roughness * edge_strength
    variance *= _compute_border_variance_factor(reference.shape, sigma)

    squared_z_scores = difference * difference / variance
    candidates = np.nonzero(squared_z_scores > _MIN_CANDIDATE_Z_SCORE**2)
    displacement_variance = _EDGE_TAIL_FACTOR * roughness + 1e-4
    displacement_costs = _compute_edge_displacement_costs(
        difference[candidates], variance[candidates], displacement_variance, reference, candidates
    )
    squared_z_scores[candidates] = np.minimum(squared_z_scores[candidates], displacement_costs)
    return np.asarray(np.sqrt(squared_z_scores))


def _compute_edge_displacement_costs(
    differences: Floats, variances: Floats, displacement_variance: float, reference: Floats, indices: tuple[Ints, ...]
) -> Floats:
    """Return the squared z-scores at `indices` if the most likely edge displacement explains part of each difference.

    A displaced edge can only produce brightness values from its neighborhood, so a brighter particle on an edge
    remains significant.
    """
    local_max: Array = reference
    local_min: Array = reference
    residuals = np.abs(differences)
    min_costs = np.full(len(differences), np.inf, np.float32)
    for distance, kernel in enumerate((_CROSS_KERNEL, _SQUARE_KERNEL, _CROSS_KERNEL, _CROSS_KERNEL)):
        next_max = np.asarray(cv2.dilate(local_max, kernel))
        next_min = np.asarray(cv2.erode(local_min, kernel))
        # The brightness change that one more pixel of displacement can explain.
        slopes = np.where(
            differences > 0, next_max[indices] - local_max[indices], local_min[indices] - next_min[indices]
        )
        # The cost is quadratic in the fraction of that pixel; this is its minimum.
        numerators = residuals * slopes / variances - distance / displacement_variance
        denominators = slopes * slopes / variances + 1 / displacement_variance
        steps = np.clip(numerators / denominators, 0, 1)
        costs = (residuals - steps * slopes) ** 2 / variances + (distance + steps) ** 2 / displacement_variance
        min_costs = np.minimum(min_costs, costs)
        residuals = residuals - slopes
        local_max = next_max
        local_min = next_min
    return min_costs


def _blur_image(values: Floats, sigma: float) -> Floats:
    kernel_size = 2 * round(2.6 * sigma) + 1
    return np.asarray(cv2.GaussianBlur(values, (kernel_size, kernel_size), sigma, borderType=cv2.BORDER_REFLECT))


def _compute_edge_strength(reference: Floats, sample_indices: Ints) -> Floats:
    """Return the maximum squared gradient in the 3 x 3 neighborhood of each pixel."""
    smooth = _blur_image(reference, _BLUR_SIGMAS[0])
    dx = cv2.Sobel(smooth, -1, 1, 0, scale=1 / 8, borderType=cv2.BORDER_REPLICATE)
    dy = cv2.Sobel(smooth, -1, 0, 1, scale=1 / 8, borderType=cv2.BORDER_REPLICATE)
    edge_strength: Array = np.asarray(cv2.dilate(dx * dx + dy * dy, _SQUARE_KERNEL))
    # An edge just outside the border may extend into only one of the two images.
    border_strength = np.quantile(edge_strength.ravel()[sample_indices], 0.98)
    edge_strength[[0, -1]] = border_strength
    edge_strength[:, [0, -1]] = border_strength
    return edge_strength


def _compute_border_variance_factor(shape: tuple[int, ...], sigma: float) -> Floats:
    """Near the border, a blur averages fewer distinct pixels, so more noise remains."""
    axis_factors = []
    for length in shape:
        positions = np.arange(length)
        border_distances = np.minimum(positions, positions[::-1]).astype(np.float32) + 0.5
        axis_factors.append(1 + np.exp(-((border_distances / sigma) ** 2)))
    return np.asarray(np.outer(*axis_factors))


def _fit_shading(difference: Floats, reference: Floats, smooth_reference: Floats, sample_indices: Ints) -> Floats:
    """Return the part of `difference` that illumination, gain and focus explain. It is too smooth to fit a defect."""
    height, width = difference.shape
    x = np.linspace(-1, 1, width, dtype=np.float32)
    y = np.linspace(-1, 1, height, dtype=np.float32)[:, None]
    illumination_terms = [np.ones((1, 1), np.float32), x, y, x * x, x * y, y * y]
    gain_terms = [smooth_reference * term for term in illumination_terms]
    focus_term = smooth_reference - _blur_image(reference, 2)
    terms = [*illumination_terms, *gain_terms, smooth_reference**2, focus_term]

    rows, columns = np.divmod(sample_indices, width)
    features = np.stack([np.broadcast_to(term, difference.shape)[rows, columns] for term in terms], dtype=float)
    targets = _blur_image(difference, 1)[rows, columns]
    residuals = targets
    for _ in range(3):  # iteratively reweighted least squares
        residual_scale = 4 * float(np.median(np.abs(residuals))) + _MIN_NOISE
        weights = 1 / (1 + (residuals / residual_scale) ** 2) ** 2
        coefficients = _solve_weighted_least_squares(features, targets, weights)
        residuals = targets - np.einsum("in,i", features, coefficients)
    return np.asarray(sum(term * coefficient for term, coefficient in zip(terms, coefficients.tolist(), strict=True)))


def _estimate_drift(
    difference: Floats, smooth_difference: Floats, smooth_reference: Floats, sample_indices: Ints
) -> Floats:
    """Return slow changes of gain and offset, plus the offset of each scan line. These would mask a small defect."""
    max_difference = 4 * float(np.median(np.abs(smooth_difference.ravel()[sample_indices]))) + 2 * _MIN_NOISE
    clipped_difference = smooth_difference.clip(-max_difference, max_difference)
    # Local linear regression of the difference on the reference.
    difference_mean = cv2.blur(clipped_difference, _DRIFT_KERNEL_SIZE)
    reference_mean = cv2.blur(smooth_reference, _DRIFT_KERNEL_SIZE)
    covariance = cv2.blur(clipped_difference * smooth_reference, _DRIFT_KERNEL_SIZE) - difference_mean * reference_mean
    variance = cv2.blur(smooth_reference**2, _DRIFT_KERNEL_SIZE) - reference_mean**2
    drift = difference_mean + covariance / (variance + 0.02) * (smooth_reference - reference_mean)

    line_offsets = np.median((difference - drift)[:, ::2], axis=1, keepdims=True)
    max_line_offset = 3 * float(np.median(np.abs(line_offsets)))
    return np.asarray(drift + line_offsets.clip(-max_line_offset, max_line_offset))


def _fit_variance_components(components: Floats, squared_differences: Floats, max_coefficients: Floats) -> Floats:
    """Return the maximum-likelihood coefficient of each row of `components`, by multiplicative updates."""
    mean_max_variance = float(np.einsum("in,i", components, max_coefficients).mean())
    coefficients = max_coefficients * min(1, 2 * float(squared_differences.mean()) / mean_max_variance + 1e-3)
    for _ in range(14):
        variances = np.einsum("in,i", components, coefficients) + _MIN_NOISE**2 / 4
        squared_z_scores = np.minimum(squared_differences / variances, 12)  # clipped, so that defects do not count
        observed = np.einsum("in,n", components, squared_z_scores / variances)
        expected = np.einsum("in,n", components, 1 / variances)
        coefficients = np.minimum(coefficients * observed / (expected + 1e-12), max_coefficients)
    return np.asarray(coefficients)


def _solve_weighted_least_squares(features: Floats, targets: Floats, weights: Floats) -> Floats:
    """`features` is (terms, samples)."""
    # einsum instead of matmul: BLAS would start threads that compete with those of the pipeline.
    weighted_features = features * weights
    normal_matrix = np.einsum("in,jn->ij", weighted_features, features)
    ridge = np.eye(len(normal_matrix)) * 1e-5 * weights.sum()
    return np.linalg.solve(normal_matrix + ridge, np.einsum("in,n", weighted_features, targets))
