"""Builders for small KLARF files in the flat (1.2) and nested (1.8) syntaxes."""

import numpy as np
import tifffile

from tests.builders.scenes import create_classified_scene, write_text_file

DIE_PITCH = (5000, 4000)
WAFER_CENTER = (2500.5, 1000.25)
CLASS_LOOKUP = {0: "Unclassified", 7: "Spot", 9: "scratch"}
FLAT_DEFECT_COLUMNS = "DEFECTID XREL YREL XINDEX YINDEX CLASSNUMBER ROUGHBINNUMBER IMAGECOUNT IMAGELIST"


def create_defect_row(defect_id, x=100.0, y=200.0, class_number=0, images=()):
    """`x` and `y` are relative to the wafer center. Each of `images` is a page number or a (page, type) tuple."""
    die_x, x_in_die = divmod(x + WAFER_CENTER[0], DIE_PITCH[0])
    die_y, y_in_die = divmod(y + WAFER_CENTER[1], DIE_PITCH[1])
    typed_images = [image if isinstance(image, tuple) else (image, 0) for image in images]
    return defect_id, x_in_die, y_in_die, int(die_x), int(die_y), class_number, typed_images


def format_flat_klarf(wafers, lookup=CLASS_LOOKUP, lot="A1", stack_name_template="{}.tif"):
    """`wafers` maps each wafer id to its rows from `create_defect_row`."""
    lines = [
        "FileVersion 1 2;",
        f'LotID "{lot}";',
        "SampleSize 1 300;",
        'StepID "etch";',
        "DiePitch {} {};".format(*DIE_PITCH),
    ]
    if lookup:
        entries = "".join(f'\n {number} "{name}"' for number, name in lookup.items())
        lines.append(f"ClassLookup {len(lookup)}{entries};")
    for wafer_id, defects in wafers.items():
        lines += [
            f'WaferID "{wafer_id}";',
            "SampleCenterLocation {} {};".format(*WAFER_CENTER),
            f"TiffFileName {stack_name_template.format(wafer_id)};",
        ]
        lines += [f"DefectRecordSpec 9 {FLAT_DEFECT_COLUMNS};", "DefectList"]
        for defect_id, x, y, die_x, die_y, class_number, images in defects:
            image_list = "".join(f" {page} {image_type}" for page, image_type in images)
            image_fields = f"{len(images)} {len(images)}{image_list}"
            lines.append(f" {defect_id} {x:.3f} {y:.6e} {die_x} {die_y} {class_number} 0 {image_fields}")
        lines[-1] += ";"
        lines += ["SummarySpec 2 TESTNO NDEFECT;", "SummaryList 1 999;"]
    return "\n".join([*lines, "EndOfFile;", ""])


def format_nested_klarf(wafers, lookup=CLASS_LOOKUP, lot="A1", stack_name_template="{}.tif"):
    """To exercise the parser, the image list is a middle column, and the lot's fields follow its wafer records."""
    lines = ['Record FileRecord "1.8" {', f'Record LotRecord "{lot}" {{']
    columns = (
        "int32 DEFECTID, int32 XREL, int32 YREL, ImageList IMAGEINFO, int32 XINDEX, int32 YINDEX, int32 CLASSNUMBER"
    )
    for wafer_id, defects in wafers.items():
        lines += [f'Record WaferRecord "{wafer_id}" {{', "Field SampleCenterLocation 2 {2500500, 1000250}"]
        lines += [
            f'Field ImageFileName 2 {{"{stack_name_template.format(wafer_id)}", "TIFF"}}',
            f"List DefectList {{ Columns 7 {{ {columns} }}",
            "Data 99 {",
        ]
        for defect_id, x, y, die_x, die_y, class_number, images in defects:
            image_list = ", ".join(f'{page} "{image_type}"' for page, image_type in images)
            image_field = f"Images {len(images)} {{{image_list}}}" if images else "N"
            lines.append(f" {defect_id} {1000 * x:.0f} {1000 * y:.0f} {image_field} {die_x} {die_y} {class_number};")
        lines += ["} }", "}"]
    lines += ["Field DiePitch 2 {5000000, 4000000}", "Field SampleSize 2 {300000000, 0}", 'Field StepID 1 {"etch"}']
    if lookup:
        lines += [
            "List ClassLookupList { Columns 3 { int32 CLASSNUMBER, string CLASSNAME, string CLASSCODE }",
            f"Data {len(lookup)} {{",
        ]
        lines += [*(f'{number} "{name}" "";' for number, name in lookup.items()), "} }"]
    return "\n".join([*lines, "}", "}", "EndOfFile;", ""])


def write_tiff_stack(path, images):
    """Each of `images` is a pixel array, or a seed for `create_classified_scene`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as writer:
        for image in images:
            pixels = create_classified_scene(image)[0] if isinstance(image, int) else image
            writer.write(pixels, metadata=None)
    return path


def write_lot(directory, seeds, file_name="lot.001", format_klarf=format_flat_klarf, class_numbers=None, **options):
    """Write a lot of one wafer, whose n-th defect shows the scene of the n-th seed. Pages are in reverse order."""
    seeds = list(seeds)
    wafer_id = options.pop("wafer", "01")
    write_tiff_stack(directory / f"{wafer_id}.tif", seeds[::-1])
    rng = np.random.default_rng(0)
    defects = []
    for index in range(len(seeds)):
        x, y = rng.uniform(-1e5, 1e5, 2)
        class_number = class_numbers[index] if class_numbers else 0
        defects.append(create_defect_row(index + 1, x, y, class_number, images=[len(seeds) - index]))
    return write_text_file(directory / file_name, format_klarf({wafer_id: defects}, **options))
