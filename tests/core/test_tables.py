import csv

from edge_yolo.core.tables import csv_line


def test_text_stays_text_and_numbers_stay_numbers():
    line = csv_line(["=1+1", "\t@x", 'a,"b"\nc', -1.5, None])
    assert next(csv.reader([line])) == ["'=1+1", "'\t@x", 'a,"b"\nc', "-1.5", ""]
