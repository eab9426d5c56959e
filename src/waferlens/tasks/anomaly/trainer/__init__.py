"""The entry point of `train anomaly`: select the images and run the architecture's trainer."""

from dataclasses import replace

from waferlens.core.errors import UsageError, format_unknown_name
from waferlens.datasets.anomaly_layouts import list_assumption_notes, read_anomaly_dataset
from waferlens.datasets.samples import get_class_key
from waferlens.tasks.anomaly.postprocess import ANOMALY_LABEL
from waferlens.tasks.anomaly.settings import AnomalySettings
from waferlens.tasks.anomaly.trainer.autoencoder import train_autoencoder
from waferlens.tasks.anomaly.trainer.memory_bank import extend_memory_bank, fit_memory_bank
from waferlens.training.job import TrainingJob
from waferlens.training.model_writer import save_trained_model

_MAX_DEFECTIVE_IMAGES = 300


def train_model(job: TrainingJob[AnomalySettings]) -> None:
    if job.references:
        raise UsageError(
            "An anomaly model takes no references. To compare dies with their references, use `waferlens compare`."
        )
    dataset = read_anomaly_dataset(
        job.data_path, with_test=False, deadline=job.get_deadline(0.8), clean_names=job.settings.clean
    )
    dataset.require_valid_labels()
    for name in job.settings.clean or ():
        if get_class_key(name) not in map(get_class_key, dataset.classes):
            raise UsageError(f"clean: {format_unknown_name('class', name, dataset.classes)}")

    good_samples = [sample for sample in dataset.samples if not len(sample.boxes)]
    if not good_samples:
        message = (
            f"{job.data_path} contains no readable good image. Give a directory of good images, a dataset with a "
            "subdirectory named good, or a dataset in which good images have empty labels."
        )
        raise UsageError("\n".join([message, *dataset.unreadable_images[:10]]))
    notes = list_assumption_notes(dataset)
    defective_samples = [sample for sample in dataset.samples if len(sample.boxes)]
    samples = good_samples + defective_samples[:: 1 + len(defective_samples) // _MAX_DEFECTIVE_IMAGES]

    if job.settings.arch == "autoencoder":
        trained_model = train_autoencoder(samples, job)
    else:
        job = replace(job, resume=False)  # fitting a memory bank is quick, and writes no checkpoint
        if job.parent_model:
            trained_model = extend_memory_bank(samples, job, job.parent_model)
        else:
            trained_model = fit_memory_bank(samples, job)
    save_trained_model(replace(trained_model, notes=notes + trained_model.notes), dataset, job, [ANOMALY_LABEL])
