"""Read the classified defects of KLARF files as a classification dataset."""

from pathlib import Path

from waferlens.core.boxes import Boxes
from waferlens.core.errors import InputError
from waferlens.core.settings import KlarfSettings
from waferlens.datasets.lot_classes import read_assigned_classes
from waferlens.datasets.lot_images import find_lot_images
from waferlens.datasets.samples import Dataset, NoLabelsError, Sample, check_deadline, parse_split_directory
from waferlens.formats.files import SIMULATED_PREFIX, walk_files
from waferlens.formats.images import open_page
from waferlens.formats.klarf.reading import is_klarf, read_klarf


def read_lot_dataset(data: Path, with_test: bool, settings: KlarfSettings, deadline: float) -> Dataset | None:
    """Return None if `data` contains no KLARF file, or is a directory without the images of its KLARF files."""
    candidates = walk_files(data) if data.is_dir() else [str(data)]
    files = [Path(file) for file in candidates if is_klarf(file)]
    is_simulated = all(file.name.startswith(SIMULATED_PREFIX) for file in files)
    dataset = Dataset(data, "KLARF", has_image_level_labels=True, simulated=is_simulated)
    class_index_by_page: dict[tuple[str, int], int] = {}
    has_images = False
    for file in files:
        split = parse_split_directory(file.relative_to(data).parts[:-1])
        if split == "test" and not with_test:
            continue
        try:
            lot = read_klarf(file)
            pages = find_lot_images(lot, settings).require_matching_pages().pages
            classes_by_wafer = [read_assigned_classes(wafer, settings) for wafer in lot.wafers]
        except InputError as error:
            dataset.problems.append(str(error))
            continue
        has_images = has_images or any(not page.problem for page in pages)
        for page in pages:
            site = page.site
            if site is None:
                continue
            check_deadline(deadline)
            wafer_classes = classes_by_wafer[site.wafer_index]
            defect_name = f"{file}, wafer {site.wafer}, defect {site.defect_id}"
            if not wafer_classes.is_classified[site.row]:
                dataset.unlabelled_images.append(defect_name)
                continue
            try:
                with open_page(page) as opened_page:
                    width, height = opened_page.width, opened_page.height
            except InputError as error:
                dataset.unreadable_images.append(f"{defect_name}: {page.path}: {error}")
                continue
            class_index = dataset.get_or_add_class(wafer_classes.get_name(wafer_classes.numbers[site.row]))
            page_key = (page.path, page.index)
            if page_key not in class_index_by_page:
                class_index_by_page[page_key] = class_index
                boxes = Boxes.from_labels([0, 0, width, height], [class_index])
                dataset.samples.append(Sample(page, width, height, boxes, split))
            elif class_index_by_page[page_key] != class_index:
                other_class = dataset.classes[class_index_by_page[page_key]]
                dataset.problems.append(f"{defect_name}: its image is also listed with the class {other_class}")
    if dataset.samples or dataset.problems:
        return dataset
    if has_images or (files and data.is_file()):
        message = f"No defect in {data} has both a readable image and a class in the column {settings.class_column}."
        raise NoLabelsError("\n".join([message, *dataset.unreadable_images[:5]]))
    return None
