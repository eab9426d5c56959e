"""Print the images per second of Ultralytics YOLO26n. Needs ultralytics, openvino, nncf and, to export, torch<2.15.

Usage: python run_yolo.py IMAGES EXPORT_DIRECTORY torch|openvino

The weights are random, so the peer finds no boxes and spends no time on their postprocessing.
"""

import os
import sys
import time
from pathlib import Path


def main(images: Path, export_directory: Path, engine: str) -> None:
    os.environ.update(CI="true", YOLO_OFFLINE="true")  # disables analytics; read on import
    from ultralytics import YOLO

    os.chdir(export_directory)
    if not Path("peer.pt").exists():
        Path("images").symlink_to(images)
        Path("data.yaml").write_text(f"path: {Path.cwd()}\ntrain: images\nval: images\nnc: 80\n")
        YOLO("yolo26n.yaml").save("peer.pt")
        YOLO("peer.pt").export(format="openvino", int8=True, data="data.yaml", fraction=0.05)

    model = YOLO("peer.pt" if engine == "torch" else next(Path().glob("*_openvino_model")), task="detect")
    model.predict(next(images.iterdir()), verbose=False)
    start_time = time.perf_counter()
    image_count = sum(1 for _ in model.predict(images, stream=True, verbose=False))
    print(image_count / (time.perf_counter() - start_time))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), sys.argv[3])
