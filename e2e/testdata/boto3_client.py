"""Works on the bucket "work" with boto3. The environment says where, and with which keys."""

import io
import os
import urllib.request
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

s3 = boto3.client("s3")
large = os.urandom(20 << 20)


def refusal(call, **arguments):
    try:
        call(Bucket="work", **arguments)
    except ClientError as error:
        return error.response["Error"]["Code"]
    return None


s3.put_object(Bucket="work", Key="boto/small é+.txt", Body=b"small")
assert Path("work/boto/small é+.txt").read_bytes() == b"small"
s3.upload_fileobj(io.BytesIO(large), "work", "boto/large")
assert Path("work/boto/large").read_bytes() == large

s3.copy({"Bucket": "work", "Key": "boto/large"}, "work", "boto/copy")
back = io.BytesIO()
s3.download_fileobj("work", "boto/copy", back)
assert back.getvalue() == large

part = s3.get_object(Bucket="work", Key="boto/small é+.txt", Range="bytes=1-2")
assert part["Body"].read() == b"ma"
assert refusal(s3.get_object, Key="boto/large", Range="bytes=99999999-") == "InvalidRange"
assert refusal(s3.put_object, Key="boto/large", Body=b"x", ChecksumCRC32="AAAAAA==") == "BadDigest"
assert refusal(s3.put_object, Key="boto/large", Body=b"x", IfNoneMatch="*") == "PreconditionFailed"

for client in s3, boto3.client("s3", config=Config(signature_version="s3v4")):
    url = client.generate_presigned_url("get_object", {"Bucket": "work", "Key": "boto/large"})
    with urllib.request.urlopen(url) as response:
        assert response.read() == large

if os.environ["AWS_ENDPOINT_URL"].startswith("https:"):  # only there does boto3 send a trailer

    def spoil_trailer(request, **_):
        body = request.body.read()
        assert b"x-amz-checksum-crc32:" in body
        request.body = io.BytesIO(body.replace(b"right", b"wrong"))

    s3.meta.events.register("before-send.s3.PutObject", spoil_trailer)
    assert refusal(s3.put_object, Key="boto/large", Body=b"right") == "BadDigest"
    assert Path("work/boto/large").read_bytes() == large

listed = [{"Key": o["Key"]} for o in s3.list_objects_v2(Bucket="work", Prefix="boto/")["Contents"]]
assert len(s3.delete_objects(Bucket="work", Delete={"Objects": listed})["Deleted"]) == 3
assert not Path("work/boto").exists()
