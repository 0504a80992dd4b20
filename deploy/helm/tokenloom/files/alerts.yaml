groups:
  - name: tokenloom
    rules:
      - alert: TokenloomModelHasNoWorker
        # Not for a model that has been scaled to none while nobody asks for it.
        expr: >-
          max by (namespace, job, model_name) (tokenloom:workers) == 0
          and sum by (namespace, job, model_name) (max_over_time(tokenloom:num_requests_waiting[5m])) > 0
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: "Requests wait for {{ $labels.model_name }}, which has no worker."
      - alert: TokenloomQueueUnreachable
        expr: min by (namespace, job) (tokenloom:queue_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A gateway cannot reach Redis, so its new requests wait and then fail.
      - alert: TokenloomRequestsFailing
        expr: >-
          sum by (namespace, job, model_name) (rate(tokenloom:requests_total{code=~"UNAVAILABLE|INTERNAL"}[5m]))
          / sum by (namespace, job, model_name) (rate(tokenloom:requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model_name }} fail."
      - alert: TokenloomSheddingLoad
        expr: >-
          sum by (namespace, job) (rate(tokenloom:requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
          / sum by (namespace, job) (rate(tokenloom:requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests meet a full backlog or a key's limit."
      - alert: TokenloomSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, model_name, le)
          (rate(tokenloom:time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 for {{ $labels.model_name }} waits over 5 s for a token. Add workers."
      - alert: TokenloomPreempting
        expr: >-
          sum by (namespace, job, model_name) (rate(tokenloom:num_preemptions_total[5m])) > 0.1
          and max by (namespace, job, model_name) (max_over_time(tokenloom:kv_cache_usage_perc[5m])) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workers for {{ $labels.model_name }} redo work for lack of KV cache. Add memory or workers."
      - alert: TokenloomWorkersDying
        expr: sum by (namespace, job, model_name) (increase(tokenloom:failovers_total{cause="lost"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workers for {{ $labels.model_name }} keep dying or hanging with requests on them."
      - alert: TokenloomGatewayBusy
        expr: rate(process_cpu_seconds_total[5m]) > 0.8 and on (job, instance) tokenloom:open_calls
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A process of the gateway {{ $labels.instance }} is near the one core that it can use. Add gateways."
