import argparse

from experiments import vision_speed


def test_benchmark_reports_fit_at_both_image_sizes(clinic, backbone, tmp_path, capsys):
    clinic[0][["shoe", "fever"]].assign(outcome=clinic[1])[:20].to_csv(tmp_path / "clinic.csv", index=False)
    parser = argparse.ArgumentParser()
    vision_speed.add_arguments(parser)
    assert (
        vision_speed.run_command(
            parser.parse_args([str(tmp_path / "clinic.csv"), "--backbone", backbone, "--images", "1"])
        )
        == 0
    )
    output = capsys.readouterr().out
    assert all(part in output for part in ("Fit on 20 rows", "backbone, 224 x 224", "backbone, 32 x 32"))
