"""Amazon S3 and the servers that speak its protocol, through s3fs."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfloop.errors import InputError, RunError, one_line, without_passwords
from tfloop.storage.failures import Missing, Refused, Transient
from tfloop.storage.stores import CONNECTIONS, PART, Entry, Store
from tfloop.storage.urls import Address

_MOST_PARTS = 10_000
_PASSING = {
    *("SlowDown", "RequestTimeout", "Throttling", "ThrottlingException", "IncompleteBody"),
    *("InternalError", "BadDigest", "XAmzContentSHA256Mismatch", "ConditionalRequestConflict"),
    "OperationAborted",
}
_BAD_KEYS = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired"}


class S3(Store):
    def __init__(self, patience: float, settings: Mapping[str, Any]) -> None:
        import s3fs
        from aiobotocore.session import AioSession

        super().__init__(patience)
        session = AioSession(profile=settings.get("profile"))
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
            # It would ask a host that the user did not name.
            session.get_component("credential_provider").remove("iam-role")
        self.client = s3fs.S3FileSystem(
            anon=str(settings.get("anon")).lower() in ("true", "1"),
            session=session,
            skip_instance_cache=True,
            use_listings_cache=False,
            config_kwargs={
                "connect_timeout": min(5.0, self.silence),
                "read_timeout": self.silence,
                "max_pool_connections": CONNECTIONS,
                **settings.get("config_kwargs", {}),
                "retries": {"total_max_attempts": 1},
            },
        )
        self.client.retries = 1

    def get(self, at: Address, start: int, stop: int | None) -> bytes:
        return self.request(at, self.client.cat_file, str(at), start=start, end=stop)

    def head(self, at: Address) -> Entry:
        found = self._call(at, "head_object", Key=at.key)
        return Entry(str(at), found["ContentLength"], found["ETag"].strip('"'))

    def listed(self, prefix: Address, deep: bool) -> list[Entry]:
        # Page by page, or one failure would begin a long listing anew.
        root, found = f"s3://{prefix.bucket}/", []
        query = {"Prefix": prefix.key} if deep else {"Prefix": prefix.key, "Delimiter": "/"}
        while True:
            page = self._call(prefix, "list_objects_v2", **query)
            for item in page.get("Contents", ()):
                found.append(Entry(root + item["Key"], item["Size"], item["ETag"].strip('"')))
            found += [
                Entry(root + item["Prefix"], 0, "") for item in page.get("CommonPrefixes", ())
            ]
            if not page.get("IsTruncated"):
                return found
            query["ContinuationToken"] = page["NextContinuationToken"]

    def put(self, at: Address, content: bytes, mode: str) -> None:
        limit = self.time_for(len(content))
        self.request(at, self.client.pipe_file, str(at), content, mode=mode, timeout=limit)

    def put_in_parts(self, at: Address, path: Path, size: int) -> None:
        begun = self._call(at, "create_multipart_upload", Key=at.key)
        upload = {"Key": at.key, "UploadId": begun["UploadId"]}
        length, parts = max(PART, -(-size // _MOST_PARTS)), []
        try:
            with open(path, "rb") as file:
                for number, start in enumerate(range(0, size, length), 1):
                    part = {"PartNumber": number, "Body": file.read(min(length, size - start))}
                    sent = self._call(
                        at, "upload_part", timeout=self.time_for(length), **upload, **part
                    )
                    parts.append({"PartNumber": number, "ETag": sent["ETag"]})
            try:
                self._call(
                    at, "complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload
                )
            except Missing:
                # An earlier try may have completed it, with only the answer lost.
                if self.head(at).size != size:
                    raise
        except Exception:
            with contextlib.suppress(InputError, RunError):
                self._call(at, "abort_multipart_upload", **upload)
            raise

    def delete(self, at: Address) -> None:
        self._call(at, "delete_object", Key=at.key)

    def _call(self, at: Address, method: str, **keywords: Any) -> Any:
        extra = self.client.req_kw  # Who pays.
        return self.request(at, self.client.call_s3, method, Bucket=at.bucket, **extra, **keywords)

    def explain(self, at: Address, error: Exception) -> Exception:
        from botocore import exceptions

        cause = error.__cause__ if hasattr(error.__cause__, "response") else error
        if isinstance(cause, exceptions.ClientError):
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return _answer(at, status, cause.response.get("Error", {}).get("Code", ""))
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return InputError(
                f"There are no credentials for {at}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; AWS_EC2_METADATA_DISABLED=false to use "
                "this machine's role; or FSSPEC_S3_ANON=true for a public bucket."
            )
        passing = exceptions.ConnectionError, exceptions.HTTPClientError
        cut = exceptions.IncompleteReadError, exceptions.FlexibleChecksumError
        settings = exceptions.BotoCoreError, ValueError, TypeError
        if isinstance(error, settings) and not isinstance(error, passing + cut):
            return InputError(
                f"Cannot reach {at} with these AWS settings: {without_passwords(one_line(error))}"
            )
        return Transient(type(error).__name__, answered=False)


def _answer(at: Address, status: int, code: str) -> Exception:
    said = f"HTTP {status}" if code in ("", str(status)) else f"HTTP {status}, {code}"
    if code in _PASSING or status in (408, 429) or (status >= 500 and status != 501):
        return Transient(said, answered=True)
    if code == "NoSuchBucket":
        return InputError(
            f"There is no bucket s3://{at.bucket}. Create it, or check AWS_ENDPOINT_URL."
        )
    if status == 404:
        return Missing(f"Cannot read {at}: there is no such object. Check the URL.")
    if status in (401, 403) or code in _BAD_KEYS:
        return Refused(
            f"The store refused access to {at} ({said}). Check that the AWS credentials are "
            "current, and that they have the rights to this bucket."
        )
    if status == 412:
        return FileExistsError(str(at))
    if status == 416:
        return EOFError(str(at))
    return InputError(
        f"The store rejected a request for {at} ({said}). Check the URL, AWS_ENDPOINT_URL and "
        "AWS_DEFAULT_REGION."
    )
