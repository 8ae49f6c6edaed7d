import bounded_tables
import pytest


def test_bounds_save_rows_and_keep_most_of_the_quality(data_folder, tmp_path):
    purchases = bounded_tables.read_purchases(data_folder / "online_retail.csv.xz")
    examples = bounded_tables.make_examples(purchases)
    settings = bounded_tables.SETTINGS
    runs = {
        name: bounded_tables.follow(settings[name], *examples) for name in ("unbounded", "both")
    }
    (rows, memory, auc), (fewer_rows, less_memory, lower_auc) = (r.iloc[-1] for r in runs.values())
    assert fewer_rows < rows / 5 and less_memory < memory / 3
    assert min(auc, lower_auc) > 0.6
    bounded_tables.plot(runs, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_headers_in_any_spelling_and_a_file_without_them(tmp_path):
    path = tmp_path / "purchases.csv"
    path.write_text("stock_code;Customer ID\n" + "007;12\n;\nA;\n" * 200)
    assert bounded_tables.read_purchases(path).to_numpy().tolist() == [["12", "007"]] * 200
    path.write_text("007,12\n" * 200)
    with pytest.raises(ValueError, match="must name CustomerID and StockCode"):
        bounded_tables.read_purchases(path)
