"""Fills the disk "objects" through S3, or describes it."""

import json
import sys
from pathlib import Path

import boto3

keys = json.loads(Path("keys.json").read_text())
s3 = boto3.client(
    "s3",
    endpoint_url="http://127.0.0.1:9000",
    region_name="us-east-1",
    aws_access_key_id=keys["s3_access_key"],
    aws_secret_access_key=keys["s3_secret_key"],
)
at = {"Bucket": "objects"}


def fill():
    s3.create_bucket(**at, ObjectLockEnabledForBucket=True)
    s3.put_object(
        **at, Key="dir/key", Body=b"one", ObjectLockMode="COMPLIANCE", ObjectLockRetainUntilDate="2200-01-01T00:00:00Z"
    )
    s3.put_object(**at, Key="dir/key", Body=b"two", ContentType="text/plain", Metadata={"by": "fixture"}, Tagging="a=b")
    s3.put_object(**at, Key="deleted", Body=b"gone")
    s3.delete_object(**at, Key="deleted")
    upload = s3.create_multipart_upload(**at, Key="unfinished")
    s3.upload_part(**at, Key="unfinished", UploadId=upload["UploadId"], PartNumber=3, Body=b"part")


def describe():
    listing = s3.list_object_versions(**at)
    for version in listing["Versions"]:
        which = {**at, "Key": version["Key"], "VersionId": version["VersionId"]}
        got = s3.get_object(**which)
        fields = ("ETag", "ContentType", "Metadata", "ObjectLockMode", "ObjectLockRetainUntilDate")
        print(
            "version",
            *which.values(),
            got["Body"].read(),
            *(got.get(name) for name in fields),
            s3.get_object_tagging(**which)["TagSet"],
        )
    for marker in listing["DeleteMarkers"]:
        print("marker", marker["Key"], marker["VersionId"])
    for upload in s3.list_multipart_uploads(**at)["Uploads"]:
        for part in s3.list_parts(**at, Key=upload["Key"], UploadId=upload["UploadId"])["Parts"]:
            print("part", upload["Key"], part["PartNumber"], part["Size"], part["ETag"])


{"fill": fill, "describe": describe}[sys.argv[1]]()
