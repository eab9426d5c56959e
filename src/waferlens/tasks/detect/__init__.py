"""The `detect` task: locate defects with bounding boxes and classify them."""
