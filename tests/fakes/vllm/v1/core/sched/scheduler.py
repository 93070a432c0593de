import os


class Scheduler:
    def __init__(self, vllm_config):
        config = vllm_config.scheduler_config
        self.running, self.waiting = [], []
        self.max_num_scheduled_tokens = config.max_num_batched_tokens
        # A later vLLM may rename what the tuner's hook leans on.
        self._limit = "renamed" if os.environ.get("FAKE_NEW_SCHEDULER") else "max_num_running_reqs"
        setattr(self, self._limit, config.max_num_seqs)
        self.dynamic_sd_lookup = None
        if schedule := vllm_config.speculative_config.get("num_speculative_tokens_per_batch_size"):
            self.dynamic_sd_lookup = [0, *(depth for first, last, depth in schedule for _ in range(first, last + 1))]

    def add_request(self, request):
        self.waiting.append(request)

    def admit(self):
        while self.waiting and len(self.running) < getattr(self, self._limit):
            self.running.append(request := self.waiting.pop(0))
            request.set()

    def finish(self, request):
        (self.running if request.is_set() else self.waiting).remove(request)
        self.admit()
