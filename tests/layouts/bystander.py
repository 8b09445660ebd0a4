"""A connector that does nothing, to share a MultiConnector with."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base

CONFIG = {"kv_connector": "Bystander", "kv_connector_module_path": __name__, "kv_role": "kv_both"}


class Bystander(base.KVConnectorBase_V1, base.SupportsHMA):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _nothing(self, *arguments, **keywords):
        pass

    update_state_after_alloc = start_load_kv = wait_for_save = _nothing
    wait_for_layer_load = save_kv_layer = _nothing
