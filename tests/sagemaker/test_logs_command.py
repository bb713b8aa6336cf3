from pixserve.cli import main


def test_logs_reads_an_endpoints_log(cloud, capsys):
    worker = "2026-01-01T00:00:00,000 [INFO ] W-9000-model_1.0-stdout MODEL_LOG - "
    lines = [
        "Traceback (most recent call last):",
        '  File "/opt/ml/model/code/inference.py", line 4, in model_fn',
        "NameError: name 'torch' is not defined",
    ]
    cloud.write_log("art", "AllTraffic/i-1", *(worker + line for line in lines))
    main(["logs", "art"])
    assert "import torch" in capsys.readouterr().out
