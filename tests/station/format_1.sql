BEGIN TRANSACTION;
CREATE TABLE actions (id INTEGER PRIMARY KEY, time TEXT NOT NULL, author TEXT NOT NULL, undone TEXT);
INSERT INTO "actions" VALUES(1,'2027-01-04T18:45:27+00:00','a',NULL);
CREATE TABLE batches (
    id INTEGER PRIMARY KEY, files TEXT NOT NULL, checksums TEXT NOT NULL, done INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE decisions (
    id INTEGER PRIMARY KEY, action INTEGER NOT NULL, item INTEGER NOT NULL, label TEXT NOT NULL, boxes TEXT
);
INSERT INTO "decisions" VALUES(1,1,1,'pit','[]');
CREATE TABLE details (item INTEGER PRIMARY KEY, results TEXT NOT NULL);
INSERT INTO "details" VALUES(1,'[{"image": "lot/01.tif", "page": 1, "width": 96, "height": 96, "pixel_size_nm": null, "verdict": "pass", "reason": null, "label": null, "score": 1.0, "probabilities": null, "inspected_box": [0, 0, 96, 96], "mask": null, "coverage": null, "defects": [], "site": {"klarf": "lot/lot.001", "lot": "A1", "wafer": "01", "wafer_index": 0, "row": 0, "defect_id": 1, "x_um": 27392.337, "y_um": -46042.657, "die_x": 5, "die_y": -12}, "reference": null, "appearance": null, "format_version": 1}
]');
INSERT INTO "details" VALUES(2,'[{"image": "lot/01.tif", "page": 0, "width": 96, "height": 96, "pixel_size_nm": null, "verdict": "pass", "reason": null, "label": null, "score": 1.0, "probabilities": null, "inspected_box": [0, 0, 96, 96], "mask": null, "coverage": null, "defects": [], "site": {"klarf": "lot/lot.001", "lot": "A1", "wafer": "01", "wafer_index": 0, "row": 1, "defect_id": 2, "x_um": -91805.295, "y_um": -96694.4729, "die_x": -18, "die_y": -24}, "reference": null, "appearance": null, "format_version": 1}
]');
CREATE TABLE files (run INTEGER, name BLOB, checksum INTEGER NOT NULL, PRIMARY KEY (run, name));
INSERT INTO "files" VALUES(1,X'6C6F742F30312E746966',635123015);
CREATE TABLE items (
    id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL, name TEXT NOT NULL,
    lot TEXT NOT NULL, wafer TEXT NOT NULL, x REAL, y REAL,
    verdict TEXT NOT NULL, predicted TEXT NOT NULL, score REAL, reason TEXT, need REAL NOT NULL,
    class TEXT NOT NULL, decision INTEGER
);
INSERT INTO "items" VALUES(1,1,'01 · 1','A1','01',27392.337,-46042.657,'pass','pass',1.0,NULL,0.0,'pit',1);
INSERT INTO "items" VALUES(2,1,'01 · 2','A1','01',-91805.295,-96694.4729,'pass','pass',1.0,NULL,0.0,'pass',NULL);
CREATE TABLE promotions (
    id INTEGER PRIMARY KEY, path TEXT NOT NULL, identity TEXT NOT NULL, time TEXT NOT NULL, author TEXT NOT NULL,
    rolled_back TEXT, rolled_back_by TEXT
);
CREATE TABLE roles (image BLOB PRIMARY KEY, held_out INTEGER NOT NULL);
INSERT INTO "roles" VALUES(X'2F6661622F6C6F742F30312E7469662331',0);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, path TEXT NOT NULL, record TEXT, replaced INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0, checksum INTEGER NOT NULL DEFAULT 0, stamp TEXT NOT NULL DEFAULT ''
);
INSERT INTO "runs" VALUES(1,'.','{"format_version": 1, "model": "/fab/slim", "identity": "f55f28c1d3f11976", "directory": "/fab", "references": null, "settings": {}, "heat_maps": false, "lots": {"lot/lot.001": "lot.001"}, "lot_checksums": {"lot/lot.001": 82657212}, "finished": true}',0,970,3299676150,'970 1799088327860796261 False');
CREATE TABLE taken (path BLOB PRIMARY KEY, stamp TEXT NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE windows (id INTEGER PRIMARY KEY, model TEXT NOT NULL, time TEXT NOT NULL, score REAL, review_share REAL);
CREATE INDEX items_by_need ON items (need DESC, id, lot, wafer, class, verdict, decision);
CREATE INDEX items_by_kind ON items (lot, wafer, class, verdict, decision);
CREATE INDEX decisions_by_item ON decisions (item);
CREATE INDEX decisions_by_action ON decisions (action);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('items',2);
COMMIT;
PRAGMA user_version = 1;
