from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from tests.builders.scenes import create_detection_scene
from waferlens.imaging.drawing import find_font_file
from waferlens.report.plots import render_png

# Matplotlib's default font lacks these glyphs, as it lacks Korean ones, but another of its bundled fonts has them.
FALLBACK_FONT_LABELS = ("\U0001d49c", "\U0001d49e")


def render_tick_label_and_get_font(label):
    figure = Figure(figsize=(1, 1))
    axes = figure.subplots()
    axes.set_xticks([0], [label])
    render_png(figure, dpi=50)
    return axes.get_xticklabels()[0].get_fontproperties().get_file()


def test_plot_selects_font_that_has_the_glyphs():
    label = FALLBACK_FONT_LABELS[0]
    assert render_tick_label_and_get_font("pit") is None
    assert render_tick_label_and_get_font(label) == find_font_file(label)
    assert find_font_file(label) != find_font_file("Ätzung")
    assert find_font_file("Ätzung") == find_font_file("pit")


def test_result_plot_renders_labels_outside_the_default_font(model):
    result = model.inspect(create_detection_scene(500, defects=[(25, 30, 0)])[0])
    plots = []
    for label in FALLBACK_FONT_LABELS:
        defect = replace(result.defects[0], label=label)
        plots.append(replace(result, defects=[defect]).plot())
    assert not np.array_equal(*plots)
