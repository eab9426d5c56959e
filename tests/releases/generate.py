"""Write `VERSION.tar.xz` beside this file with the code of one release.

To add a release, run this from the repository root, then commit the archive:

    git worktree add ../release COMMIT
    python -m tests.releases.generate ../release

Before that, add the version to `RELEASE_MODELS` with a model for each task and for each new network. If the release
has moved its export function, update `patch_export`, the only code here that touches a release's internals.
Never regenerate an existing archive: it stands for the files that users have.

An archive holds:

    manifest.json   for each model and run, the arguments that produced it; identities of earlier releases' models
    images/, references/, die_maps/, lot/   the inputs
    models/NAME/    a complete model
    runs/NAME/      the release's own results for that model, for `recipe.toml` and for the lot
    workspace/      a review workspace, and in `workspace.json` the release's HTTP responses for it
"""

import importlib
import json
import os
import shutil
import sqlite3
import sys
import tarfile
import time
import tomllib
from contextlib import closing
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

from tests.releases import synthetic
from tests.releases.archives import ARCHIVE_DIRECTORY, BUILD_DIRECTORY, VERSIONS, parse_version
from tests.releases.server import get_json, post_json, run_server

MANTISSA_BITS = 3
ACTIVE_CHANNEL_COUNT = 12  # a layer keeps from this many to twice as many nonzero channels
MAX_DENSE_LINEAR_WEIGHTS = 10_000
TRAINING_IMAGE_COUNT = 72
LOT_DEFECT_COUNT = 15

DETECTOR = {"backbone": "test_resnet", "epochs": 8, "scale": 0.75, "batch_size": 16}
MODELS = {
    "detector": ("detect", DETECTOR | {"precision": "int8", "pixel_size": "10nm"}),
    "reference_detector": ("detect", DETECTOR | {"references": "data/detect/references"}),
    "slim_detector": ("detect", DETECTOR | {"backbone": "resnet18", "slim": True, "precision": "int8"}),
    "yolo_detector": ("detect", {"arch": "yolov7-tiny", "epochs": 1, "scale": 0.5}),  # too brief to find a defect
    "trained_yolo_detector": ("detect", {"arch": "yolov7-tiny", "epochs": 4, "scale": 1, "batch_size": 8}),
    "frozen_classifier": ("classify", {"arch": "fast", "backbone": "test_resnet", "size": 64, "epochs": 12}),
    "transformer_classifier": ("classify", {"arch": "patches", "backbone": "test_vit", "size": 64, "epochs": 8}),
    "tuned_classifier": (
        "classify",
        {"arch": "cnn", "size": 32, "epochs": 10, "batch_size": 16, "learning_rate": 0.004},
    ),
    "segmenter": ("segment", {"backbone": "test_resnet", "epochs": 3, "scale": 0.75, "batch_size": 6}),
    "memory_anomaly": ("anomaly", {"backbone": "test_resnet", "scale": 1, "memory_size": 64}),
    "autoencoder_anomaly": ("anomaly", {"arch": "autoencoder", "size": 32, "latent_size": 8, "epochs": 1}),
    "signature": ("signature", {"size": 32, "epochs": 6, "batch_size": 16}),
}
COMMON_MODELS = ["frozen_classifier", "segmenter", "memory_anomaly"]
RELEASE_MODELS = {
    "0.1.0": ["detector"],
    "0.2.0": ["detector", "frozen_classifier", "transformer_classifier", "tuned_classifier", "segmenter"],
    "0.3.0": [*COMMON_MODELS, "detector", "reference_detector", "yolo_detector", "autoencoder_anomaly", "ensemble"],
    "0.4.0": [*COMMON_MODELS, "slim_detector", "signature"],
    "0.5.0": [*COMMON_MODELS, "slim_detector", "signature", "detector", "trained_yolo_detector", "ensemble"],
}

RECIPE = """\
screen = "models/memory_anomaly"
classify = "models/frozen_classifier"
measure = "models/segmenter"

[limits]
killer_classes = ["pit"]
max_size = "30px"
"""


def activate_release(source_directory, version):
    """Make this process and its children import the release, and report its version rather than the installed one."""
    metadata_directory = BUILD_DIRECTORY / "metadata"
    synthetic.write_text(
        metadata_directory / f"waferlens-{version}.dist-info" / "METADATA",
        f"Metadata-Version: 2.1\nName: waferlens\nVersion: {version}\n",
    )
    paths = [str(source_directory / "src"), str(metadata_directory)]
    sys.path[:0] = paths
    sys.dont_write_bytecode = True
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONDONTWRITEBYTECODE="1", LOGNAME="operator")
    waferlens = importlib.import_module("waferlens")
    assert Path(waferlens.__file__).is_relative_to(source_directory)
    return waferlens


def sparsify_layer(module, _inputs=None):
    """Zero most channels, so that a network of fixed width compresses to a few kilobytes."""
    is_large_linear = isinstance(module, torch.nn.Linear) and module.weight.numel() > MAX_DENSE_LINEAR_WEIGHTS
    if torch.jit.is_tracing() or not (is_large_linear or isinstance(module, torch.nn.Conv2d)):
        return
    for weight in (module.weight.data, module.weight.data.transpose(0, 1)):
        if len(weight) % 16 == 0 and len(weight) > 16:
            stride = 2 ** ((len(weight) // ACTIVE_CHANNEL_COUNT).bit_length() - 1)
            weight.unflatten(0, (-1, stride))[:, 1:] = 0


def compress_network(network):
    for module in network.modules():
        sparsify_layer(module)
    for parameter in network.parameters():
        if parameter.ndim > 1:
            mantissa, exponent = torch.frexp(parameter.data)
            steps = 2 ** (MANTISSA_BITS + 1)
            parameter.data.copy_(torch.ldexp(torch.round(mantissa * steps) / steps, exponent))


def patch_export():
    """Compress each network before the release exports and calibrates it, and keep int8 graphs on any processor."""
    module = importlib.import_module("waferlens.training.export")
    original_export = module.export

    def export_compressed(network, *arguments):
        compress_network(network)
        return original_export(network, *arguments)

    module.export = export_compressed
    module.gains_from = lambda precision: precision == "int8"
    module.holds = lambda *_: True
    torch.nn.modules.module.register_module_forward_pre_hook(sparsify_layer)


def write_backbone(architecture):
    """Write a backbone directory with random weights."""
    directory = Path("backbones", architecture)
    synthetic.write_text(directory / "config.json", json.dumps({"architecture": architecture}))
    torch.manual_seed(0)
    network = timm.create_model(architecture)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(module.weight)  # timm zeroes the last one of each block, which disables the block
    compress_network(network)
    save_file(network.state_dict(), directory / "model.safetensors")
    return str(directory)


def train_model(waferlens, name):
    if name == "ensemble":
        members = sorted(path for path in Path("models").glob("*detector") if "yolo" not in path.name)
        references = "data/detect/references" if Path("models/reference_detector").exists() else None
        waferlens.ensemble(members, "data/detect", "models/ensemble", references=references, flips=["horizontal"])
        return {"task": "detect", "references": bool(references)}
    task, settings = MODELS[name]
    if "backbone" in settings:
        settings = settings | {"backbone": write_backbone(settings["backbone"])}
    data_directory = synthetic.write_dataset(Path("data", task), task, TRAINING_IMAGE_COUNT)
    waferlens.train(task, data_directory, f"models/{name}", progress=False, **{"precision": "f32"} | settings)
    return {"task": task, "references": "references" in settings}


def write_run(waferlens, name, model, inputs, **settings):
    arguments = {"model": model, "inputs": inputs, "precision": "f32", "report": False} | settings
    waferlens.inspect(out=f"runs/{name}", progress=False, **arguments)
    return arguments


def write_workspace():
    """Review the lot and the detector's run, undo a decision, retrain, promote, and record the responses."""
    for name in ("lot", "slim_detector"):
        shutil.copytree(f"runs/{name}", f"workspace/{name}")
    synthetic.write_text(Path("training.toml"), 'epochs = 4\nprecision = "f32"\n')
    with run_server("workspace", "--model", "models/frozen_classifier", "--training", "training.toml") as client:
        item_ids = sorted(item["id"] for item in get_json(client, "/api/items")["items"])
        for index, name in enumerate([*synthetic.CLASSES, "good"]):
            post_json(client, "/api/decisions", author="Ada", items=item_ids[index:LOT_DEFECT_COUNT:3], label=name)
        post_json(client, "/api/decisions", author="Bo", items=item_ids[:1], label="scratch")
        post_json(client, "/api/undo", author="Bo")

        training_id = post_json(client, "/api/trainings", author="Ada")["id"]
        while (training := get_json(client, "/api/models")["trainings"][0])["state"] == "running":
            time.sleep(0.5)
        assert training["state"] == "done", training
        post_json(client, f"/api/trainings/{training_id}/promote", author="Ada")

        boxes = [{"label": "spot", "box": [10, 12, 30, 28]}]
        post_json(client, "/api/decisions", author="Bo", items=[item_ids[LOT_DEFECT_COUNT]], boxes=boxes)
        routes = ["/api/state", "/api/items", "/api/models", *(f"/api/items/{item_id}" for item_id in item_ids)]
        responses = {route: get_json(client, route) for route in routes}
        inspection = client.post("/api/inspect", content=Path("images/900.png").read_bytes()).raise_for_status()
    with closing(sqlite3.connect("workspace/review.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    synthetic.write_text(Path("workspace.json"), json.dumps({"get": responses, "inspect": inspection.json()}))


def get_earlier_identities(waferlens, version):
    """Runs and workspaces of this release also store the identities of models that earlier releases wrote."""
    identities = {}
    for earlier in VERSIONS:
        if parse_version(earlier) < parse_version(version):
            with tarfile.open(ARCHIVE_DIRECTORY / f"{earlier}.tar.xz") as archive:
                archive.extractall(Path("earlier", earlier), filter="data")
            for path in sorted(Path("earlier", earlier, "models").iterdir()):
                identities[f"{earlier}/{path.name}"] = waferlens.load(path).identity
    return identities


def write_archive(version, source_directory):
    def normalize_member(member):
        member.uid = member.gid = member.mtime = 0
        member.uname = member.gname = ""
        return member

    for name in ("backbones", "data", "earlier", "metadata"):
        shutil.rmtree(name, ignore_errors=True)
    local_paths = [os.fsencode(f"{path}/") for path in (source_directory, ARCHIVE_DIRECTORY, sys.prefix, Path.home())]
    with tarfile.open(ARCHIVE_DIRECTORY / f"{version}.tar.xz", "w:xz", preset=7) as archive:
        for path in sorted(path for path in Path().rglob("*") if path.is_file()):
            content = path.read_bytes()
            assert not any(local_path in content for local_path in local_paths), f"{path} contains a local path"
            archive.add(path, filter=normalize_member)


def generate_release(source_directory):
    version = tomllib.loads((source_directory / "pyproject.toml").read_text())["project"]["version"]
    waferlens = activate_release(source_directory, version)
    patch_export()
    synthetic.write_inspection_inputs(Path())
    manifest = {"models": {}, "runs": {}}
    for name in RELEASE_MODELS[version]:
        print(f"{time.strftime('%X')} {version}: training {name}", flush=True)
        model = manifest["models"][name] = train_model(waferlens, name)
        settings = {"references": "references"} if model["references"] else {}
        if model["task"] == "detect":
            settings["min_score"] = 0.05
        inputs = "die_maps" if model["task"] == "signature" else "images"
        manifest["runs"][name] = write_run(waferlens, name, f"models/{name}", inputs, **settings)
    if parse_version(version) >= (0, 4, 0):
        synthetic.write_text(Path("recipe.toml"), RECIPE)
        synthetic.write_lot(Path("lot"), LOT_DEFECT_COUNT)
        manifest["runs"]["recipe"] = write_run(waferlens, "recipe", "recipe.toml", "images")
        manifest["runs"]["lot"] = write_run(waferlens, "lot", "models/frozen_classifier", "lot/lot.001")
        manifest["earlier_identities"] = get_earlier_identities(waferlens, version)
        write_workspace()
    synthetic.write_text(Path("manifest.json"), json.dumps(manifest, indent=1))
    write_archive(version, source_directory)


def main():
    source_directory = Path(sys.argv[1]).resolve()
    BUILD_DIRECTORY.mkdir()
    os.chdir(BUILD_DIRECTORY)
    try:
        generate_release(source_directory)
    finally:
        shutil.rmtree(BUILD_DIRECTORY)


if __name__ == "__main__":
    main()
