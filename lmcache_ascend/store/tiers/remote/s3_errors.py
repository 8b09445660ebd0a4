"""An S3 server's refusal in words, with the cure."""

from lmcache_ascend.store.tiers.remote.s3_client import Reply

_CURES = {
    "InvalidAccessKeyId": "check aws_access_key_id",
    "SignatureDoesNotMatch": "check aws_secret_access_key",
    "AuthorizationHeaderMalformed": "check s3_region",
    "PermanentRedirect": "check the host and s3_region",
    "RequestTimeTooSkewed": "set this host's clock",
    "NoSuchBucket": "create the bucket, or correct the URL",
}
_RIGHTS = "GetObject and ListBucket to read, and PutObject and DeleteObject to save"


def error_of(reply: Reply, rights: str = _RIGHTS) -> ConnectionError:
    """`rights` are those that the request needs."""
    cure = f"allow the key {rights}" if reply.code == "AccessDenied" else _CURES.get(reply.code)
    if reply.status in (429, 503):
        cure = "the server throttles requests: raise the bucket's limit"
    return ConnectionError(f"{reply}; {cure}" if cure else str(reply))
