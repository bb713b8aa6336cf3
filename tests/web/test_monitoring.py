"""The dashboard and the alert rules, held against a real server's /metrics and real promtool."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import requests
import yaml

import pixserve
from pixserve.handlers import errors
from tests.servers import post
from tests.support import ROOT, eventually, photo, saved
from tests.web.models import held_worker

ALERTS = ROOT / "monitoring/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
USES = [
    *((target["expr"], target["legendFormat"]) for target in TARGETS),
    *((rule["expr"], rule["annotations"]["summary"]) for rule in RULES),
    *((v["query"], "") for v in DASHBOARD["templating"]["list"] if v["type"] == "query"),
]
SCRAPED = 'job="pixserve",instance="here"'
"""What Prometheus adds to each sample."""
MATCHER = r'(\w+)(=~?)"([^"]*)"'
KEYWORDS = {"sum", "by", "on", "group_left", "or", "rate", "increase"}
KEYWORDS |= {"histogram_quantile", "label_values"}

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")


@pytest.fixture(scope="module")
def samples(server):
    """Each series as `name{labels}` with its value, after good, bad and refused requests."""
    client = server.client("twice", retry_seconds=0)
    with pytest.raises(errors.UnsupportedMedia):
        client(b"some text")
    server.hold.touch()
    with ThreadPoolExecutor(10) as pool:
        try:
            calls = [pool.submit(client, photo())]
            held_worker(server)
            calls += [pool.submit(client, photo()) for _ in range(9)]
            assert isinstance(next(as_completed(calls, 300)).exception(), errors.Overloaded)
        finally:
            server.hold.unlink()

    return scrape(server, "GPUMemoryUtilization{", "PixserveOutputPixels{", "PixserveErrors{")


def scrape(server, *awaited):
    def page():
        text = requests.get(f"{server.metrics_url}/metrics", timeout=60).text
        return all(name in text for name in awaited) and text

    found = re.findall(r"^(\w+)\{(.*)\} (\S+)$", eventually(page, 300), re.MULTILINE)
    series = {f"{name}{{{SCRAPED},{labels}}}": float(value) for name, labels, value in found}
    return series | {f"up{{{SCRAPED}}}": 1}


def faults(query, caption, samples):
    """What a query and its legend or summary name that the server does not give."""
    given = {}
    for series in samples:
        labels = given.setdefault(series.partition("{")[0], {})
        for label, _, value in re.findall(MATCHER, series):
            labels.setdefault(label, set()).add(value)
    found, known = [], set(KEYWORDS)
    for name, matchers in re.findall(r"(\w+)\{(.*?)\}", query):
        labels = given.get(name, {})
        known |= set(labels)
        for label, _, wanted in re.findall(MATCHER, matchers):
            # A model's error is first listed when it happens, under the name of its class.
            values = labels.get(label, set()) | set(dir(errors) if name == "PixserveErrors" else ())
            if label not in labels or not (wanted[0] == "$" or set(wanted.split("|")) <= values):
                found.append(f"{name}{{{label}={wanted}}}")
    words = re.findall(r"\b[A-Za-z_]\w*", re.sub(r"\w+\{.*?\}|\[.*?\]", "", query))
    words += re.findall(r"\{\{(?: \$labels\.)?(\w+)", caption)
    return found + [word for word in words if word not in known]


def test_every_name_and_label_is_on_the_real_metrics_page(samples):
    assert {query: found for query, text in USES if (found := faults(query, text, samples))} == {}
    assert any('Type="Overloaded"' in series and value for series, value in samples.items())


@pytest.mark.slow
def test_ray_has_them_all_but_those_of_the_host():
    with pixserve.serve(engine="ray", port=0, runtime="torch", precision="fp32") as ray:
        for body in (saved(photo()), b"some text"):
            post(ray, "upscale-x2", body)
        samples = scrape(ray, "PixserveOutputPixels{", "PixserveErrors{")
    ours = [use for use in USES if "Pixserve" in use[0]]
    assert len(ours) > 10 and [found for use in ours for found in faults(*use, samples)] == []


@pytest.mark.parametrize(
    ("query", "caption"),
    [
        ('PixserveImage{job="pixserve"}', ""),
        ('PixserveImages{Model="twice"}', ""),
        ('MemoryUsed{Level="Worker"}', ""),
        ('PixserveErrors{Type=~"InferenceError|OutOfRam"}', ""),
        ('sum by (Stage) (PixserveImages{job="pixserve"})', ""),
        ('PixserveImages{job="pixserve"}', "{{DeviceId}}"),
        ("PixserveBare > 1", ""),
    ],
)
def test_a_wrong_name_would_be_noticed(samples, query, caption):
    assert len(faults(query, caption, samples)) == 1


def promtool(*words):
    done = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def evaluate(folder, *scenes):
    """A scene is series by name, and queries with the count of results due after 20 minutes."""
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f"({query}) or vector(0)",
                    "eval_time": "20m",
                    "exp_samples": [{"labels": "{}", "value": count}],
                }
                for query, count in counts.items()
            ],
        }
        for series, counts in scenes
    ]
    (folder / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("test", "rules", folder / "test.yml")


@needs_promtool
def test_every_panel_draws_something_from_the_real_series(samples, tmp_path):
    def filled(query):
        return re.sub(r"\$\w+", ".*", query.replace("$__rate_interval", "5m"))

    rising = {series: f"0+{value:f}x20" for series, value in samples.items()}
    drawn = {f"group(({filled(target['expr'])}) >= 0)": 1 for target in TARGETS}
    evaluate(tmp_path, (rising, drawn))


@needs_promtool
def test_each_alert_fires_on_its_own_trouble_and_not_just_short_of_it(tmp_path):
    def series(name, labels=""):
        return f"{name}{{{SCRAPED},{labels}}}"

    bucket = "PixserveRequestSeconds_bucket"
    background = {
        series("PixserveImages", 'ModelName="m"'): "0+95x20",  # jobs have no request's time
        series("PixserveModelState", 'State="not loaded"'): "1x20",
        series(bucket, 'le="60"'): "0+100x20",
        series(bucket, 'le="+Inf"'): "0+100x20",
    }
    # The series, its values when all is well, and its values in trouble.
    troubles = {
        "Down": (series("up"), "1x20", "0x20"),
        "NoWorker": (series("PixserveModelState", 'State="broken"'), "0x18 1 1", "1x20"),
        "ModelFailing": (
            series("PixserveErrors", 'ModelName="m",Type="OutOfMemory"'),
            *("0+4x20", "0+6x20"),
        ),
        "WorkersDying": (series("PixserveRefusals", 'Type="WorkerDied"'), "0x10 1x9", "0x10 3x9"),
        "Overloaded": (series("PixserveRefusals", 'Type="Overloaded"'), "0x18 9 9", "0+1x20"),
        "Slow": (series(bucket, 'le="30"'), "0+96x20", "0+90x20"),
        "MemoryLow": (series("MemoryUtilization", 'Level="Host"'), "89x20", "91x20"),
        "GpuMemoryLow": (series("GPUMemoryUtilization"), "94x20", "96x20"),
        "DiskLow": (series("DiskUtilization", 'Level="Host"'), "89x20", "91x20"),
    }
    assert [f"Pixserve{name}" for name in troubles] == [rule["alert"] for rule in RULES]
    well = background | {name: values for name, values, _ in troubles.values()}
    firing = 'count(ALERTS{{alertstate="firing",alertname=~"Pixserve{}"}})'.format
    scenes = [
        (well | {name: values}, {firing(alert): 1, firing(".*"): 1})
        for alert, (name, _, values) in troubles.items()
    ]
    promtool("check", "rules", ALERTS)
    evaluate(tmp_path, (well, {firing(".*"): 0}), *scenes)
