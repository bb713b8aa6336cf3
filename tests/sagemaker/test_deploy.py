"""deploy and delete on moto. One local server answers for the endpoints."""

import json
import tarfile
import tempfile

import pytest
import yaml
from PIL import Image
from werkzeug import Response

from pixserve.checking.cloudwatch import endpoint_log
from pixserve.cli import main
from pixserve.handlers import errors
from pixserve.sagemaker import rollout
from pixserve.sagemaker.deployment import delete, deploy
from pixserve.sagemaker.predictor import Predictor
from tests.sagemaker.cloud import BUCKET, REGION, ROLE, refusal
from tests.support import noise, photo, saved

IMAGE = Image.fromarray(photo(40, 56))


@pytest.fixture
def launch(cloud, stand_in, archive, monkeypatch, tmp_path):
    cloud.stand_in = stand_in
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    usual = {"instance_type": "ml.c5.xlarge", "name": "art", "role": ROLE, "skip_check": True}
    return lambda **options: deploy(archive, **usual | options)


def variant(cloud):
    return cloud.configuration("art")["ProductionVariants"][0]


def own_bucket(cloud):
    place = {"LocationConstraint": REGION}
    cloud.client("s3").create_bucket(Bucket="mine", CreateBucketConfiguration=place)
    cloud.client("s3").put_object(Bucket="mine", Key="pixserve/art/notes.txt", Body=b"mine")


def test_deploy_predict_and_delete(cloud, launch, archive):
    launch(instance_count=2, max_instances=4, scaling_target=7)
    assert cloud.read(cloud.container("art")["ModelDataUrl"]) == archive.read_bytes()
    assert variant(cloud)["InitialInstanceCount"] == 2
    (target,) = cloud.scaling("scalable_targets")["ScalableTargets"]
    assert (target["MinCapacity"], target["MaxCapacity"]) == (2, 4)
    (policy,) = cloud.scaling("scaling_policies")["ScalingPolicies"]
    assert policy["TargetTrackingScalingPolicyConfiguration"]["TargetValue"] == 7

    predictor = Predictor("art")
    assert predictor.predict(IMAGE.convert("CMYK")).size == (112, 80)
    small = predictor.predict(saved(photo(40, 56)), format="jpeg", max_side=28)
    assert (small.format, small.size) == ("JPEG", (56, 40))
    with pytest.raises(errors.CorruptImage, match="cut short"):
        predictor.predict(saved(photo())[:200])
    with pytest.raises(errors.SettingsError, match="pixserve delete art"):
        launch()

    cloud.write_log("art", f"{variant(cloud)['VariantName']}/i-1", "one", "two")
    assert endpoint_log("art") == ["one", "two"]
    assert main(["delete", "art"]) == 0
    assert cloud.inventory() == []
    with pytest.raises(errors.ServerError, match="no log"):
        endpoint_log("art")


def test_serverless_refuses_a_large_body_before_sending_it(cloud, launch):
    predictor = launch(instance_type=None, serverless=True, serverless_memory_mb=3072)
    assert variant(cloud)["ServerlessConfig"] == {"MemorySizeInMB": 3072, "MaxConcurrency": 5}
    assert cloud.container("art")["Environment"]["PIXSERVE_ENDPOINT"] == "serverless"
    large = saved(noise(1250, 1250))
    with pytest.raises(errors.TooLarge, match=r"4,194,304.*max_side"):
        predictor.predict(large)
    assert cloud.calls.count("Invoke") == 1
    assert predictor.predict(large, max_side=32).size == (64, 64)
    too_large_in_base64 = saved(noise(1100, 1100))
    assert predictor.predict(too_large_in_base64, max_side=32, strength=0.5).size == (64, 64)


def test_async_goes_through_s3_and_leaves_nothing_there(cloud, launch):
    predictor = launch(asynchronous=True, max_instances=2)
    assert int(cloud.container("art")["Environment"]["TS_MAX_REQUEST_SIZE"]) > 2**30
    assert "Backlog" in str(cloud.scaling("scaling_policies"))
    before = cloud.inventory()
    assert predictor.predict(IMAGE, max_side=28).size == (56, 40)
    with pytest.raises(errors.UnsupportedMedia):
        predictor.predict(b"%PDF-1.7 and so on")
    assert cloud.inventory() == before
    predictor.delete()
    assert cloud.inventory() == []


@pytest.mark.parametrize(
    ("instance_type", "options", "planned"),
    [
        ("ml.g5.xlarge", {}, ["gpu-py312", "inference-gpu-3-1", '"PIXSERVE_NEEDS_GPU": "true"']),
        ("ml.g5.xlarge", {"image_uri": "mine"}, ["inference-gpu-4-1", "PIXSERVE_NEEDS_GPU"]),
        ("ml.c7g.large", {}, ["pytorch-inference-arm64:2.6.0-cpu-py312"]),
    ],
)
def test_the_image_and_the_host_suit_the_instance(launch, capsys, instance_type, options, planned):
    launch(instance_type=instance_type, dry_run=True, **options)
    plan = capsys.readouterr().out
    assert [text for text in planned if text not in plan] == []
    assert ("InferenceAmiVersion" in plan) == ("NEEDS_GPU" in plan) == ("g5" in instance_type)


@pytest.mark.slow
def test_every_gpu_gets_a_worker_and_batches(cloud, launch, caplog, tmp_path):
    launch(instance_type="ml.g4dn.12xlarge", dry_run=True)
    assert "uses only 1. Add `--set workers=4`" in caplog.text
    launch(instance_type="ml.g4dn.12xlarge", max_side=999)
    (tmp_path / "sent.tar.gz").write_bytes(cloud.read(cloud.container("art")["ModelDataUrl"]))
    with tarfile.open(tmp_path / "sent.tar.gz") as sent:
        config = yaml.safe_load(sent.extractfile("model-config.yaml"))
    assert (config["minWorkers"], config["batchSize"]) == (4, 8)


def test_a_predictor_waits_for_a_model_that_is_loading(cloud, launch, monkeypatch):
    predictor, loading = launch(), refusal("ModelNotReadyException", "Not ready.", 429)
    refusals = iter([loading] * 4)
    cloud.overrides["Invoke"] = lambda _, usual: next(refusals, None) or usual()
    assert predictor.predict(IMAGE).size == (112, 80)
    monkeypatch.setattr("pixserve.sagemaker.remote._LOADING_SECONDS", 0)
    cloud.overrides["Invoke"] = lambda *_: loading
    with pytest.raises(errors.ModelUnavailable, match="still loading"):
        predictor.predict(IMAGE)


def test_delete_keeps_captured_data_and_what_was_there_before(cloud, launch):
    own_bucket(cloud)
    cloud.write_log("art", "AllTraffic/i-0", "an earlier endpoint's")
    before = cloud.inventory()
    launch(bucket="mine", data_capture=True, capture_percent=10)
    capture = cloud.configuration("art")["DataCaptureConfig"]
    assert capture["InitialSamplingPercentage"] == 10
    key = capture["DestinationS3Uri"].removeprefix("s3://mine/") + "/1.jsonl"
    cloud.client("s3").put_object(Bucket="mine", Key=key, Body=b"{}")
    cloud.write_log("art", f"{variant(cloud)['VariantName']}/i-1", "ours")
    assert f"Kept the captured data in {capture['DestinationS3Uri']}" in str(delete("art"))
    assert cloud.inventory() == sorted([*before, f"mine/{key}"])
    assert endpoint_log("art") == ["an earlier endpoint's"]


def test_delete_spares_an_endpoint_that_took_over_the_name(cloud, launch):
    launch()
    sagemaker = cloud.client("sagemaker")
    sagemaker.delete_endpoint(EndpointName="art")
    theirs = sagemaker.create_endpoint(EndpointName="art", EndpointConfigName="art")["EndpointArn"]
    assert "someone else's" in str(delete("art"))
    assert cloud.inventory() == [theirs]
    with pytest.raises(errors.SettingsError, match="did not deploy"):
        delete("art")


def test_a_newer_record_is_not_acted_on(cloud, launch):
    launch()
    place = {"Bucket": BUCKET, "Key": "pixserve/art/deployment.json"}
    cloud.client("s3").put_object(**place, Body=b'{"version": 2}')
    before = cloud.inventory()
    with pytest.raises(errors.ServerError, match="Upgrade pixserve"):
        delete("art")
    assert cloud.inventory() == before


def test_a_failed_start_shows_its_cause_and_is_removed(cloud, launch):
    statuses = iter(["Creating", "Creating"])

    def start(_, usual):
        reply = usual()
        described = cloud.client("sagemaker").describe_endpoint_config(EndpointConfigName="art")
        stream = described["ProductionVariants"][0]["VariantName"] + "/i-1"
        cloud.write_log("art", stream, "ModuleNotFoundError: No module named 'einops'")
        return reply

    def describe(_, usual):
        if (reply := usual()).status_code != 200:
            return reply
        failed = {"EndpointStatus": next(statuses, "Failed"), "FailureReason": "No healthy ping."}
        return Response(json.dumps(json.loads(reply.data) | failed))

    cloud.overrides = {"CreateEndpoint": start, "DescribeEndpoint": describe}
    with pytest.raises(errors.ServerError, match=r"(?s)No healthy ping.*einops.*Removed"):
        launch()
    assert cloud.inventory() == []


@pytest.mark.parametrize(
    ("operation", "code", "fix"),
    [
        ("CreateEndpoint", "ResourceLimitExceeded", "Service Quotas"),
        ("PutScalingPolicy", "AccessDeniedException", "Have PutScalingPolicy allowed"),
        ("Invoke", "ModelError", "did not answer"),
    ],
)
def test_a_refusal_gets_a_fix_and_leaves_nothing(cloud, launch, operation, code, fix):
    cloud.overrides[operation] = lambda *_: refusal(code, "No.")
    with pytest.raises(errors.PixserveError, match=fix):
        launch(max_instances=2)
    assert cloud.inventory() == []


def test_an_interrupted_deploy_is_removed(cloud, launch, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(rollout, "settled_endpoint", interrupt)
    with pytest.raises(KeyboardInterrupt):
        launch()
    assert "CreateEndpoint" in cloud.calls
    assert cloud.inventory() == []


def test_a_refused_sample_fails_the_deploy(cloud, launch, tmp_path):
    (tmp_path / "sample.txt").write_text("no image at all")
    with pytest.raises(errors.BadRequest, match="failed its test request"):
        launch(sample=tmp_path / "sample.txt")
    assert cloud.inventory() == []


def test_a_dry_run_prints_the_plan_and_changes_nothing(cloud, archive, capsys):
    flags = ["--instance-type", "ml.g5.xlarge", "--role", ROLE, "--max-instances", "3"]
    assert main(["deploy", str(archive), *flags, "--dry-run", "--skip-check"]) == 0
    plan = capsys.readouterr().out
    assert all(x in plan for x in ("2.6.0-gpu-py312", '"upscale-x2"', '"MaxCapacity": 3'))
    assert all(call.startswith(("Describe", "GET", "HEAD", "POST")) for call in cloud.calls)
    assert cloud.inventory() == []


def test_a_dry_run_needs_no_credentials(cloud, archive, capsys, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert deploy(archive, serverless=True, dry_run=True, skip_check=True) is None
    assert f"s3://sagemaker-{REGION}-ACCOUNT/" in capsys.readouterr().out


def test_what_the_account_lacks_gets_a_fix(cloud, launch, monkeypatch):
    with pytest.raises(errors.SettingsError, match="create a role"):
        launch(role=None)
    trust = {"Effect": "Allow", "Principal": {"Service": "sagemaker.amazonaws.com"}}
    policy = json.dumps({"Statement": [trust]})
    cloud.client("iam").create_role(RoleName="serving", AssumeRolePolicyDocument=policy)
    with pytest.raises(errors.SettingsError, match=r"does not exist.*one of serving"):
        launch(role="servng")
    with pytest.raises(errors.SettingsError, match="no bucket absent"):
        launch(role="serving", bucket="absent")
    with pytest.raises(errors.SettingsError, match=r"Did you mean ml\.c5\.xlarge"):
        launch(instance_type="ml.c5.xlarg")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(errors.SettingsError, match="aws configure"):
        launch()
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    with pytest.raises(errors.SettingsError, match="--region"):
        launch()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("", "Say where"),
        ("--instance-type ml.eia2.medium", "retired Elastic Inference"),
        ("--instance-type ml.c5.large --accelerator-type ml.eia2.medium", "ml.g4dn.xlarge"),
        ("--instance-type ml.inf1.xlarge", "Inf2"),
        ("--instance-type ml_c5", "Neo"),
        ("--instance-type ml.c7g.large --engine ray", "Arm"),
        ("--instance-type ml.p2.xlarge", "K80"),
        ("--instance-type ml.g7e.2xlarge", "--engine ray"),
        ("--instance-type ml.p6-b200.48xlarge", "Blackwell"),
        ("--instance-type ml.p6e-gb200.36xlarge --engine ray", "Arm"),
        ("--instance-type ml.t2.large --max-instances 2", "burstable"),
        ("--instance-type ml.c5.large --instance-count 3 --max-instances 2", "Raise it"),
        ("--instance-type ml.c5.large --async --data-capture", "refuses"),
        ("--instance-type ml.c5.large --serverless", "no instance type"),
        ("--serverless --max-instances 2", "scales by itself"),
        ("--serverless --serverless-memory-mb 1500", "1024, 2048"),
        ("--serverless --name my_model", "hyphens"),
        ("other.pt --serverless", "several models"),
    ],
)
def test_the_impossible_is_refused_before_anything_is_done(cloud, capsys, flags, advice):
    cloud.calls.clear()
    assert main(["deploy", "absent.pt", *flags.split()]) == 1
    assert advice in capsys.readouterr().err
    assert cloud.calls == []
