"""Box lists: the same three frames in each format and layout, and common annotation errors."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from chipnode import ChipnodeError
from chipnode.files.annotations import is_box_list, read_boxes
from chipnode.files.datasets import list_chips
from chipnode_export.frame_loader import crop_labelled_chips, iter_clip_frames
from tests.images import encode_tiff, encode_with_pillow

IMAGE = encode_with_pillow(np.zeros((100, 200), np.uint8))
EXPECTED = {
    "a.png": ([(10, 20, 30, 40, "car"), (100, 50, 20, 10, "no")], []),
    "b.png": ([], [(0, 0, 50, 50, "DontCare")]),
    "c.png": ([], []),
}

CSV = "path,x,y,w,h,label\na.png,10,20,30,40,car\nb.png,0,0,50,50,DontCare\nc.png,,,,,\na.png,100,50,20,10,no\n"
YOLO = {"a": "0 0.125 0.4 0.15 0.4\r\n\r\n1 .5 .5 .6 .5 .6 .6 .5 .6\r\n", "b": "2 0.125 0.25 0.25 0.5 0.98"}
NAMES = "names: [car, no, DontCare]\n"
CLASSES = "car\nno\nDontCare\n"


def build_images(directory):
    return {f"{directory}/{name}": IMAGE for name in EXPECTED}


def build_yolo_labels(directory):
    return {f"{directory}/{stem}.txt": rows for stem, rows in YOLO.items()}


def build_coco_json(name_key="file_name", list_key="annotations", prefix="", **changes):
    boxes = [(name, box) for name, (objects, ignored) in EXPECTED.items() for box in objects + ignored]
    return json.dumps(
        {
            "images": [{"id": name, name_key: prefix + name} for name in EXPECTED],
            list_key: [
                {"image_id": name, "bbox": box[:4], "category_id": len(box[4])} | changes for name, box in boxes
            ],
            "categories": [{"id": len(name), "name": name} for name in ("car", "no", "DontCare")],
        }
    )


def build_voc_files(directory, extra=""):
    def build_object_xml(x, y, w, h, label):
        corners = f"<xmin>{x + 1}</xmin><ymin>{y + 1}.0</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
        return f"<object><name> {label} </name>{extra}<bndbox>{corners}</bndbox></object>"

    return {
        f"{directory}/{name[0]}.xml": "<annotation><filename>old name.jpg</filename>"
        + "".join(build_object_xml(*box) for box in objects + ignored)
        + "</annotation>"
        for name, (objects, ignored) in EXPECTED.items()
    }


LAYOUTS = {
    "csv": ("list.csv", {"list.csv": CSV} | build_images(".")),
    "csv from a spreadsheet": (
        "list.csv",
        {"list.csv": "\ufeffMy boxes\n" + CSV.replace(",", ";").replace("x;y", "X;Y").replace(";30;", ";30,0;")},
    ),
    "csv of corners and box sizes": (
        "list.csv",
        {
            "list.csv": "label,path,xmin,ymin,xmax,ymax,width,height\ncar,a.png,10,20,40,60,30,40\n"
            "no,a.png,100,50,120,60,20,10\nDontCare,b.png,0,0,50,50,51,51\n,c.png,,,,,,"
        }
        | build_images("."),
    ),
    "csv of corners, with a row twice": (
        "list.csv",
        {
            "list.csv": "label,path,xmin,ymin,xmax,ymax\ncar,a.png,10,20,40,60\ncar,a.png,10,20,40,60\n"
            "no,a.png,100,50,120,60\nDontCare,b.png,0,0,50,50\nNA,c.png,NA,NA,NA,NA"
        },
    ),
    "coco": (
        "annotations/instances_val.json",
        {"annotations/instances_val.json": build_coco_json()} | build_images("val"),
    ),
    "coco misspelt": ("val.json", {"val.json": build_coco_json("filename", "annotation")} | build_images("JPEGImages")),
    "coco from another host": (
        "x.json",
        {"x.json": build_coco_json(prefix="C:\\Users\\me\\")} | build_images("images"),
    ),
    "coco among its images": ("train", {"train/_annotations.coco.json": build_coco_json()} | build_images("train")),
    "voc": (".", build_voc_files("Annotations") | build_images("JPEGImages")),
    "voc's annotations": ("Annotations", build_voc_files("Annotations") | build_images("JPEGImages")),
    "voc among its images": (".", build_voc_files("day") | build_images("day")),
    "voc's image set": (
        "ImageSets/Main/val.txt",
        {"ImageSets/Main/val.txt": "a\nb\n\nc\n", "Annotations/d.xml": ""}
        | build_voc_files("Annotations")
        | build_images("JPEGImages"),
    ),
    "yolo": (
        "data.yaml",
        {"data.yaml": "path: /elsewhere\ntrain: images/train\nnames:\n  0: car\n  1: no\n  2: DontCare"}
        | build_images("images/train")
        | build_yolo_labels("labels/train"),
    ),
    "yolo from Roboflow": (
        ".",
        {"data.yaml": "train: ../train/images\n" + NAMES}
        | build_images("train/images")
        | build_yolo_labels("train/labels"),
    ),
    "yolo with capitalized directories": (
        ".",
        {"classes.txt": CLASSES} | build_images("Images") | build_yolo_labels("Labels"),
    ),
    "yolo with nc and classes.txt": (
        ".",
        {"data.yaml": "train: images\nnc: 3", "classes.txt": CLASSES}
        | build_images("images")
        | build_yolo_labels("labels"),
    ),
    "yolo from CVAT": (
        "data.yaml",
        {
            "data.yaml": "path: .\ntrain: train.txt\n" + NAMES,
            "train.txt": "".join(f"data/images/train/{name}\n" for name in EXPECTED),
        }
        | build_images("images/train")
        | build_yolo_labels("labels/train"),
    ),
    "darknet from CVAT": (
        ".",
        {
            "obj.data": "classes = 3\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n",
            "obj.names": CLASSES,
            "train.txt": "".join(f"data/obj_train_data/{name}\n" for name in EXPECTED),
            "obj_valid_data/d.png": IMAGE,
        }
        | build_images("obj_train_data")
        | build_yolo_labels("obj_train_data"),
    ),
    "darknet with JPEGImages": (
        ".",
        {"_darknet.labels": CLASSES} | build_images("JPEGImages") | build_yolo_labels("labels"),
    ),
    "voc's per-class image set": (
        "ImageSets/Main/car_val.txt",
        {"ImageSets/Main/car_val.txt": "a  1\nb  0\nc -1\n"}
        | build_voc_files("Annotations")
        | build_images("JPEGImages"),
    ),
    "voc with parts": (
        ".",
        build_voc_files(".", "<part><name>wheel</name><bndbox><xmin>1</xmin></bndbox><difficult>1</difficult></part>")
        | build_images("."),
    ),
    "csv with filename, class and the image's size": (
        "list.csv",
        {
            "list.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,200,100,car,10,20,40,60\n"
            "a.png,200,100,no,100,50,120,60\nb.png,200,100,DontCare,0,0,50,50\nc.png,200,100,,,,,"
        },
    ),
    "yolo's split": ("images/val", {"data.yaml": NAMES} | build_images("images/val") | build_yolo_labels("labels/val")),
    "yolo among its images": (
        "set",
        {"set/classes.txt": "car\nno\nDontCare\n"} | build_images("set") | build_yolo_labels("set"),
    ),
}


@pytest.fixture
def write_dataset(tmp_path, save_file):
    def write_files(data, files):
        for name, content in files.items():
            save_file(name, content.encode() if isinstance(content, str) else content)
        return tmp_path / data

    return write_files


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_boxes_returns_same_frames_for_every_layout(write_dataset, layout):
    def round_boxes(boxes):
        return [(*np.round(box[:4], 6), box.label) for box in boxes]

    data = write_dataset(*LAYOUTS[layout])
    frames = read_boxes(data)
    assert {frame.path.name: (round_boxes(frame.boxes), round_boxes(frame.ignored)) for frame in frames} == EXPECTED
    assert len({frame.group for frame in frames}) == len(frames) == 3
    assert all(frame.frame is None and (frame.path.is_file() or "csv" in layout) for frame in frames)
    with pytest.raises(ChipnodeError, match=re.escape(str(data))):
        list_chips(data)


def test_read_boxes_groups_by_clip_and_sorts_frames(write_dataset):
    rows = "path,frame,x,y,w,h,label,group\na.mp4,7,1,2,3,4,car\nb.mp4,0,,,,,,dusk\na.mp4,2.0,1,2,3,4,car"
    first, second, other = read_boxes(write_dataset("list.csv", {"list.csv": rows}))
    assert [(frame.path.name, frame.frame) for frame in (first, second, other)] == [
        ("a.mp4", 2),
        ("a.mp4", 7),
        ("b.mp4", 0),
    ]
    assert first.group == second.group != other.group == "dusk"


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": build_coco_json(iscrowd=1)} | build_images("."),
        build_voc_files(".", "<difficult>1</difficult>") | build_images("."),
    ],
    ids=["crowd", "difficult"],
)
def test_read_boxes_ignores_crowd_and_difficult_objects(write_dataset, files):
    assert [(len(frame.boxes), len(frame.ignored)) for frame in read_boxes(write_dataset(".", files))] == [
        (0, 2),
        (0, 1),
        (0, 0),
    ]


def build_voc_splits(**image_sets):
    lists = {f"ImageSets/Main/{name}.txt": "\n".join(stems) for name, stems in image_sets.items()}
    return lists | build_voc_files("Annotations") | build_images("JPEGImages")


def build_yolo_splits(config):
    return {"data.yaml": config, "train/a.png": IMAGE, "train/a.txt": "", "val/b.png": IMAGE, "val/b.txt": ""}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (build_yolo_splits("train: train\nval: val\ntest:\n" + NAMES), ["a", "b"]),
        (build_yolo_splits("train: train\nvalidation: val\ntest: null\nnc: 3"), ["a", "b"]),
        (build_yolo_splits("train: train\nval: [train, val]\n" + NAMES), ["a", "b"]),
        (build_voc_splits(train="a", val="b"), ["a", "b"]),
        (build_voc_splits(train="a", val="b", trainval="ab"), ["a", "b"]),
        (build_voc_splits(train="a", val="b", trainval="ab", test=""), ["a", "b"]),
        (build_voc_splits(train="a", val="b", trainval="ab", test="c"), ["ab", "c"]),
        (build_voc_splits(val="b", trainval="abc"), ["ac", "b"]),
        (build_voc_splits(Train="ab", Validation="bc"), ["ab", "c"]),
    ],
)
def test_read_boxes_returns_disjoint_splits(write_dataset, files, expected):
    data = write_dataset(".", files)
    assert ["".join(frame.path.stem for frame in read_boxes(data, split)) for split in ("train", "test")] == expected


@pytest.mark.parametrize(
    ("files", "split", "message"),
    [
        (build_voc_splits(trainval="abc"), "test", "`test`"),
        (build_voc_splits(test="c"), "train", "`train`"),
        (build_yolo_splits("train: train\nval: train\n" + NAMES), "test", r"data\.yaml"),
    ],
)
def test_read_boxes_rejects_split_without_own_images(write_dataset, files, split, message):
    with pytest.raises(ChipnodeError, match=message):
        read_boxes(write_dataset(".", files), split)


def read_all_boxes(data):
    return [(*np.round(box[:4], 6), *box[4:]) for frame in read_boxes(data) for box in frame.boxes]


def build_yolo(rows, config=None):
    """Return the files of one 200×100 image with the label `rows`, and a data.yaml with the extra keys `config`."""
    return {"a.png": IMAGE, "a.txt": rows} | ({} if config is None else {"data.yaml": f"train: .\nnc: 2\n{config}"})


YOLO_BOX = "0 0.5 0.5 0.1 0.2"
YOLO_POLYGON = "0 .45 .4 .55 .4 .55 .6 .45 .6"


@pytest.mark.parametrize(
    ("rows", "config", "expected_track"),
    [
        (f"{YOLO_BOX} 0.9", None, ""),
        (f"{YOLO_BOX} 1", None, ""),
        (f"{YOLO_BOX} 7", None, "7"),
        (f"{YOLO_BOX} 0.9 7", None, "7"),
        (f"{YOLO_BOX} 0.9 1\n1 .2 .2 .1 .1 0.8 2", None, "1"),
        (f"{YOLO_BOX} 0\n1 .2 .2 .1 .1 1", None, "0"),
        (YOLO_POLYGON, None, ""),
        (f"{YOLO_POLYGON} 0.9", None, ""),
        (f"{YOLO_POLYGON} 0.9 7", None, "7"),
        ("0 .45 .4 .55 .4 .5 .6\n1 .1 .9 .2 .9 .2 1", "kpt_shape: [0, 0]", ""),
        (YOLO_POLYGON, "", ""),
        (f"{YOLO_BOX} .1 .1 .9 .9", "kpt_shape: [2, 2]", ""),
        (f"{YOLO_BOX} .5 .5 2 0 0 0 0.9 7", "kpt_shape: [2, 3]", "7"),
    ],
)
def test_read_boxes_separates_yolo_shape_from_trailing_values(write_dataset, rows, config, expected_track):
    assert read_all_boxes(write_dataset(".", build_yolo(rows, config)))[0] == (90, 40, 20, 20, "0", expected_track)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_read_boxes_scales_yolo_by_oriented_image_size(write_dataset, image_format):
    pixels = np.zeros((100, 200), np.uint8)
    pixels[20:40, 120:160] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # Display the image rotated 90° clockwise.
    if image_format == "TIFF":
        content = encode_tiff(pixels, extratags=[(0x0112, "H", 1, 6)])
    else:
        content = encode_with_pillow(pixels, image_format, exif=exif)
    data = write_dataset(".", {f"a.{image_format.lower()}": content, "a.txt": "0 0.7 0.7 0.2 0.2"})
    assert read_all_boxes(data) == [(60, 120, 20, 40, "0", "")]
    ((frame, _),) = iter_clip_frames(read_boxes(data))
    assert frame.pixels[120:160, 60:80].mean() > 240


def build_coco(*annotations, **image):
    content = {
        "images": [{"id": 0, "file_name": "a.png"} | image],
        "categories": [{"id": 0, "name": "objects"}, {"id": 90, "name": "car"}],
        "annotations": [{"image_id": 0, "category_id": 90} | annotation for annotation in annotations],
    }
    return {"a.json": json.dumps(content), "a.png": IMAGE}


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ({"bbox": [10, 20, 30, 40], "attributes": {"rotation": 90.0, "track_id": 0}}, (5, 25, 40, 30, "car", "0")),
        ({"bbox": [10, 20, 30, 40], "attributes": {"rotation": 180}, "track_id": 4}, (10, 20, 30, 40, "car", "4")),
        ({"bbox": [], "segmentation": [[10, 20, 40, 20, 30, 30], [20, 60, 21, 59]]}, (10, 20, 30, 40, "car", "")),
        ({"bbox": [10, 20, 30, 40], "segmentation": {"counts": "abc", "size": [1, 1]}}, (10, 20, 30, 40, "car", "")),
    ],
)
def test_read_boxes_applies_coco_extensions(write_dataset, caplog, annotation, expected):
    files = build_coco(annotation, {"bbox": [], "segmentation": []}, width=200, height=100)
    assert read_all_boxes(write_dataset("a.json", files)) == [expected]
    assert [record.args[0] for record in caplog.records] == [1]


def build_voc(corners, header="", extra=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, corners, strict=True))
    content = f"<annotation>{header}<object><name>car</name><bndbox>{box}</bndbox>{extra}</object></annotation>"
    return {"a.xml": content, "a.png": IMAGE}


def test_read_boxes_keeps_one_pixel_voc_box(write_dataset):
    files = build_voc((1, 1, 1, 1), "<size><width>0</width><height>0</height></size>")
    assert read_all_boxes(write_dataset(".", files)) == [(0, 0, 1, 1, "car", "")]


def test_read_boxes_reads_cvat_voc_as_zero_based_with_attributes(write_dataset):
    source = "<source><database>Unknown</database><annotation>Unknown</annotation><image>Unknown</image></source>"
    attributes = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute>"
        "<attribute><name>track_id</name><value>3</value></attribute></attributes>"
    )
    assert read_all_boxes(write_dataset(".", build_voc((10, 20, 40, 60), source, attributes))) == [
        (5, 25, 40, 30, "car", "3")
    ]


@pytest.mark.parametrize("column", ["track", "Track_ID"])
def test_read_boxes_carries_csv_track(write_dataset, column):
    cells = ["7", "7.0", "gate 1", "", "NA", "-1"]
    rows = "".join(f"a.mp4,{index},1,2,3,4,car,{cell}\n" for index, cell in enumerate(cells))
    boxes = read_all_boxes(write_dataset("a.csv", {"a.csv": f"path,frame,x,y,w,h,label,{column}\n{rows}"}))
    assert [box[-1] for box in boxes] == ["7", "7", "gate 1", "", "", ""]


@pytest.mark.parametrize("name", ["a.MTS", "a.nut"])
def test_read_boxes_keeps_frames_of_any_video_container(write_dataset, name):
    rows = f"path,frame,x,y,w,h,label\n{name},0,1,2,3,4,car\n{name},5,2,2,3,4,car"
    assert [frame.frame for frame in read_boxes(write_dataset("a.csv", {"a.csv": rows}))] == [0, 5]


def build_mot(rows, image_directory="img1"):
    """Return a sequence of three frames. Each is black but for one pixel, whose value is the frame's number."""
    files = {"gt/gt.txt": rows}
    for number in 1, 2, 3:
        pixels = np.zeros((100, 200), np.uint8)
        pixels[30, 20] = number
        files[f"{image_directory}/{number:06}.png"] = encode_with_pillow(pixels)
    return files


@pytest.mark.parametrize("data", [".", "gt/gt.txt"])
def test_read_boxes_reads_mot_sequence_as_one_clip(write_dataset, data):
    files = build_mot("1,5,11,21,30,40,1,1,0.8\n3,5,12,21,30,40,1,1,1\n3,6,1,1,9,9,0,7,1\n", "frames")
    info = "[Sequence]\nname=gate\nimDir=frames\nseqLength=3\nimWidth=200\nimHeight=100\nimExt=.png\n"
    frames = read_boxes(write_dataset(data, files | {"seqinfo.ini": info}))
    assert [(frame.frame, frame.boxes, len(frame.ignored)) for frame in frames] == [
        (0, ((10, 20, 30, 40, "pedestrian", "5"),), 0),
        (1, (), 0),
        (2, ((11, 20, 30, 40, "pedestrian", "5"),), 1),
    ]
    assert len({frame.group for frame in frames}) == 1
    assert [chip.max() for chip in crop_labelled_chips(frames, "thermal")[1]] == [1, 3]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (build_mot("1, 5, 11, 21, 30, 40, 1, 4.48, 5.5, 0"), (10, 20, 30, 40, "pedestrian", "5")),
        (build_mot('"1";5;11,5;21;30;40;1;1;0,8\r\n;;;;\r\n'), (10.5, 20, 30, 40, "pedestrian", "5")),
        (build_mot("1,5,11,21,30,40,1,2,1"), (10, 20, 30, 40, "2", "5")),
        (build_mot("1,-1,10,20,30,40,1,2,1.0") | {"gt/labels.txt": "car\nbus"}, (10, 20, 30, 40, "bus", "")),
    ],
    ids=["world coordinates", "spreadsheet", "unnamed class", "CVAT"],
)
def test_read_boxes_reads_mot_variants(write_dataset, files, expected):
    assert read_all_boxes(write_dataset(".", files)) == [expected]


def test_is_box_list_ignores_sidecar_files_of_chips(write_dataset):
    sidecar_files = {
        "car/a.txt": "17 30 128 128 0.3",
        "car/a.xml": "<product/>",
        "car/a.json": "{}",
        "run.yaml": "epochs: 3",
    }
    assert not is_box_list(write_dataset(".", sidecar_files | build_images("car")))
    assert not is_box_list(write_dataset("list.csv", {"list.csv": "path,label,x,y\ncar/a.png,car,3,4"}))


def test_read_boxes_skips_zero_area_box_with_warning(write_dataset, caplog):
    assert (
        read_boxes(write_dataset("list.csv", {"list.csv": CSV.replace("10,20,30", "10,20,0")}))[0].boxes[0].label
        == "no"
    )
    assert "list.csv, line 2" in caplog.text


INVALID_LISTS = {
    "missing column": ("no `h`", "a.csv", {"a.csv": "path,x,y,w,label\na.png,1,2,3,car"}),
    "empty cell": ("line 2: `w`", "a.csv", {"a.csv": CSV.replace("20,30", "20,")}),
    "negative width": ("line 2: .*-30", "a.csv", {"a.csv": CSV.replace("20,30", "20,-30")}),
    "missing label": (r"line 2: .*\[10.0, 20.0, 30.0, 40.0\]", "a.csv", {"a.csv": CSV.replace("car", "")}),
    "label without box": ("line 4: .*'car'", "a.csv", {"a.csv": CSV.replace(",,,,,", ",,,,,car")}),
    "ambiguous comma": ("`x` is 1,234", "a.csv", {"a.csv": CSV.replace("10,20,30", '"1,234",20,30')}),
    "ambiguous point": (
        r"`x` is 1\.234",
        "a.csv",
        {"a.csv": CSV.replace(",", ";").replace(";10;20;30", ";1.234;20;30")},
    ),
    "video without frame": ("line 2: `frame`", "a.csv", {"a.csv": CSV.replace("a.png", "a.mp4")}),
    "normalized coordinates": (r"a\.csv.*pixels", "a.csv", {"a.csv": "path,x,y,w,h,label\na.png,.1,.2,.3,.4,car"}),
    "chip list": (r"a\.csv.*path,x,y,w,h,label", "a.csv", {"a.csv": "path,label\na.png,car"}),
    "json that is not coco": (r"a\.json.*COCO", "a.json", {"a.json": "[]"}),
    "missing coco image": (r"'a\.png'", "a.json", {"a.json": build_coco_json()}),
    "unknown coco category": (
        "annotation 1: .*category 99",
        "a.json",
        {"a.json": build_coco_json(category_id=99)} | build_images("."),
    ),
    "two coco files": (r"2 COCO.*train\.json", ".", {"train.json": build_coco_json(), "val.json": build_coco_json()}),
    "missing voc image": (r"a\.xml.*JPEGImages", ".", build_voc_files("Annotations")),
    "malformed xml": (r"a\.xml.*VOC", "a.xml", {"a.xml": "<annotation>"}),
    "mixed splits": (
        "train, val",
        ".",
        build_images("images/train") | build_images("images/val") | build_yolo_labels("labels/val"),
    ),
    "unnamed yolo class": (
        "line 3: .*class 1",
        ".",
        {"classes.txt": "car"} | build_images(".") | build_yolo_labels("."),
    ),
    "yolo in pixels": (
        r"c\.txt, line 1: .*10.*40",
        ".",
        {"c.txt": "0 10 20 30 40"} | build_images(".") | build_yolo_labels("."),
    ),
    "missing yolo split": (r"data\.yaml.*images/train", "data.yaml", {"data.yaml": "train: images/train\n" + NAMES}),
    "malformed yaml": (r"data\.yaml.*YOLO", "data.yaml", {"data.yaml": "names: ["}),
    "ambiguous trailing values": (r"line 1: .*0\.9 and 1", ".", build_yolo(f"{YOLO_BOX} 0.9 1")),
    "undeclared keypoints": ("line 1: .*16.*`kpt_shape`", ".", build_yolo(YOLO_BOX + " .5 .5 .9" * 4)),
    "keypoints missing from yaml": ("14.*`kpt_shape`", ".", build_yolo(YOLO_BOX + " .48 .45" * 5, "")),
    "two undeclared keypoints": ("8.*`kpt_shape`", ".", build_yolo(f"{YOLO_BOX} .48 .45 .52 .55", "")),
    "wrong keypoint count": ("`kpt_shape`.*10", ".", build_yolo(f"{YOLO_BOX} .5 .5 2", "kpt_shape: [2, 3]")),
    "invalid trailing value": (r"\[-0.78\]", ".", build_yolo(f"{YOLO_BOX} -0.78")),
    "wrong class count": ("1 `names`.*`nc`.*2", ".", build_yolo(YOLO_BOX, "names: [car]")),
    "missing label files": (r"`train`.*a\.png", ".", {"data.yaml": "train: .\n" + NAMES} | build_images(".")),
    "missing listed image": (r"'gone\.png'", ".", {"data.yaml": "train: a.txt\n" + NAMES, "a.txt": "gone.png"}),
    "two yolo configurations": (r"a\.yaml, b\.yaml", ".", {"a.yaml": NAMES, "b.yaml": NAMES}),
    "mixed splits with years": (
        "train2017, val2017",
        ".",
        build_images("train2017") | build_images("val2017") | build_yolo_labels("val2017"),
    ),
    "resized image in csv": (
        "line 2 .*400×200.*200×100",
        "a.csv",
        {"a.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,400,200,car,10,20,40,60", "a.png": IMAGE},
    ),
    "resized image": (r"a\.json.*400×200.*200×100", "a.json", build_coco(width=400, height=200)),
    "rotated image": (
        r"a\.xml.*100×200.*EXIF",
        ".",
        build_voc((1, 1, 5, 5), "<size><width>100</width><height>200</height></size>"),
    ),
    "long bbox": (r"annotation 1: `bbox`.*0\.5", "a.json", build_coco({"bbox": [1, 2, 3, 4, 0.5]})),
    "run-length segmentation": (
        "annotation 1: .*`segmentation`",
        "a.json",
        build_coco({"bbox": [], "segmentation": {"counts": "a"}}),
    ),
    "no coco boxes": (r"a\.json has a `bbox`", "a.json", build_coco({"bbox": []})),
    "duplicate category id": (
        r"a\.json.*id 2",
        "a.json",
        {"a.json": build_coco_json().replace('"id": 3', '"id": 2')} | build_images("."),
    ),
    "two names for one image": (
        r"'day/a\.png'.*'night/a\.png'",
        "a.json",
        {"a.json": build_coco_json(prefix="day/").replace("day/b", "night/a")} | build_images("."),
    ),
    "frames of still image": (
        r"line 3: `frame`.*a\.gif",
        "a.csv",
        {"a.csv": "path,frame,x,y,w,h,label\na.gif,0,,,,,\na.gif,1,,,,,"},
    ),
    "mot frame zero": ("line 1: .*frame 0", ".", build_mot("0,1,1,1,5,5,1,1,1")),
    "short mot row": ("line 1: .*'1, 1, 1, 1'", ".", build_mot("1,1,1,1")),
    "mot image zero": (r"000000\.png", ".", build_mot("") | {"img1/000000.png": IMAGE}),
    "mot without images": (r"gt\.txt.*img1", "gt.txt", {"gt.txt": ""}),
}
"""Maps a case to a pattern of the values that its error must name, and to its input."""


@pytest.mark.parametrize("case", INVALID_LISTS)
def test_read_boxes_rejects_invalid_list(write_dataset, case):
    pattern, data, files = INVALID_LISTS[case]
    with pytest.raises(ChipnodeError, match=pattern):
        read_boxes(write_dataset(data, files))
