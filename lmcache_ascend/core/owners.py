"""Whose KV an object is. An owner is a digest of the model, then one of the tenant's salt."""

from typing import Annotated

import msgspec

from lmcache_ascend.core.keys import MODEL_BYTES, TENANT_BYTES

_Model = Annotated[bytes, msgspec.Meta(min_length=MODEL_BYTES, max_length=MODEL_BYTES)]
_Tenant = Annotated[bytes, msgspec.Meta(min_length=TENANT_BYTES, max_length=TENANT_BYTES)]


def model_of(owner: bytes) -> bytes:
    return owner[:MODEL_BYTES]


def tenant_of(owner: bytes) -> bytes:
    return owner[MODEL_BYTES:]


class Owners(msgspec.Struct, frozen=True, array_like=True):
    """Those with any of these models and this tenant. None stands for all."""

    models: frozenset[_Model] | None = None
    tenant: _Tenant | None = None

    @property
    def is_everyone(self) -> bool:
        return self.models is None and self.tenant is None

    def includes(self, owner: bytes) -> bool:
        """An object of format 1 has an empty owner, which only everyone includes."""
        return (self.models is None or model_of(owner) in self.models) and (
            self.tenant is None or tenant_of(owner) == self.tenant
        )
