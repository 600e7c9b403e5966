"""Telling, by its name or its first bytes, whether a file is likely to hold a secret."""

import re
from collections.abc import Sequence

from fleetctl.remote.git_files import Found
from fleetctl.store.digests import cached_digests

_NAMES = re.compile(
    r"""(?:\A|/)(?:
        \.env(?:[._-][^/]*|~|rc)? | [^/]*\.(?:env|p12|pfx|ppk|jks|keytab|tfstate|tfstate\.backup)
        | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)? | [._]netrc | kubeconfig | rclone\.conf | kaggle\.json
        | \.(?:pypirc|npmrc|pgpass|git-credentials|s3cfg|boto|vault-token|secrets) | \.?vast_api_key
        | \.?(?:secrets?|credentials)\.(?:json|ya?ml|toml|ini) | client_secret[^/]*\.json
        | \.(?:ssh|aws|azure|gnupg|kube|oci|runpod|secrets)/.+ | \.config/(?:gcloud|gh|vastai)/.+
        | \.docker/config\.json | \.dvc/config\.local | \.?huggingface/(?:token|stored_tokens)
    )\Z""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_EXAMPLES = re.compile(r"(?:\A|[/._-])(?:example|sample|template|dist)(?:\.env)?\Z", re.IGNORECASE)
_LARGEST_KEY_BYTES = 16 << 10
# A key's header begins a line, unlike one that is quoted in code. Google's credentials are JSON under any name.
_CONTENTS = re.compile(
    rb"\A\s*-----BEGIN [A-Z0-9 ]*PRIVATE KEY"
    rb"|\A\s*(?:-----BEGIN |Bag Attributes).*\n-----BEGIN [A-Z0-9 ]*PRIVATE KEY"
    rb'|\A\s*\{(?=.*"type"\s*:\s*"(?:service_account|authorized_user)").*"(?:private_key|refresh_token)"\s*:',
    re.DOTALL,
)


def has_secret_name(path: str) -> bool:
    return bool(_NAMES.search(path)) and not _EXAMPLES.search(path)


def _verdict(path: str) -> str:
    with open(path, "rb") as file:
        return "key" if _CONTENTS.match(file.read(_LARGEST_KEY_BYTES)) else ""


def holding_keys(found: Sequence[Found], cache_name: str) -> set[str]:
    """The names of the files that are private keys. A file is read again only when it has changed."""
    with cached_digests("keys", cache_name, digest=_verdict) as verdicts:
        return {name for name, path, info in found if info.st_size <= _LARGEST_KEY_BYTES and verdicts.of(path, info)}
