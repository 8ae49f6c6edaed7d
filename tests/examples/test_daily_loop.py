import daily_loop

import tf_embedvar as ev


def test_days_build_on_each_other_and_the_table_levels_off(tmp_path):
    days = [daily_loop.run_day(tmp_path) for _ in range(5)]
    assert [stats["clock"] for stats in days] == [40, 80, 120, 160, 200]
    assert [round(stats["rows"], -2) for stats in days] == [2000, 3000, 4000, 4000, 4000]
    assert [round(stats["evicted_keys"], -2) for stats in days] == [0, 0, 0, 1000, 1000]
    saved = sum(len(rows.keys) for rows in ev.checkpoint.read_rows(tmp_path, "items"))
    assert saved == days[-1]["rows"]
