# promtool test rules deploy/prometheus/alerts_test.yaml
# A series has one sample a minute from time 0. "5+2x3" is 5 7 9 11, and "_" is a missed scrape.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: one non-finite step alerts for ten minutes, and the job's name stays text
    interval: 1m
    input_series:
      - series: 'quadriga_train_non_finite_timestamp_seconds{job_id="a", job_name="{{ \"x\" }}"}'
        values: _x5 290x30
      - series: 'quadriga_train_non_finite_timestamp_seconds{job_id="trial", sweep_id="s"}'
        values: _x5 290x30
    alert_rule_test:
      - alertname: QuadrigaNonFiniteLoss
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job_id: a, job_name: '{{ "x" }}', severity: warning}
            exp_annotations:
              summary: '{{ "x" }} had a NaN or infinite loss or gradient.'
              description: >-
                `quadriga status a` shows the step, and `quadriga explain` names the examples and
                the layer.
    promql_expr_test:
      - expr: &non_finite sum by (job_id) (ALERTS{alertname="QuadrigaNonFiniteLoss", alertstate="firing"})
        eval_time: 4m
      - {expr: *non_finite, eval_time: 14m, exp_samples: [{labels: '{job_id="a"}', value: 1}]}
      - {expr: *non_finite, eval_time: 15m}

  - name: gradients explode when they stay high, not for a spike or in a job that has ended
    interval: 1m
    input_series:
      - {series: 'quadriga_train_grad_norm_max{job_id="exploding"}', values: 2x19 50+500x10}
      - {series: 'quadriga_train_grad_norm_max{job_id="spike"}', values: 2x19 900 900 2x10}
      - {series: 'quadriga_train_grad_norm_max{job_id="large"}', values: 5000+100x30}
      - {series: 'quadriga_train_grad_norm_max{job_id="ended"}', values: 2x19 900x10}
      - {series: 'quadriga_train_grad_norm_max{job_id="trial", sweep_id="s"}', values: 2x19 900x10}
      - {series: 'quadriga_job_devices{job_id="trial", sweep_id="s"}', values: 8x30}
      - {series: 'quadriga_job_devices{job_id="exploding"}', values: 8x30}
      - {series: 'quadriga_job_devices{job_id="spike"}', values: 8x30}
      - {series: 'quadriga_job_devices{job_id="large"}', values: 8x30}
      - {series: 'quadriga_job_devices{job_id="ended"}', values: 8x19 0x10}
    promql_expr_test:
      - expr: &exploding sum by (job_id) (ALERTS{alertname="QuadrigaExplodingGradients", alertstate="firing"})
        eval_time: 21m
      - {expr: *exploding, eval_time: 23m, exp_samples: [{labels: '{job_id="exploding"}', value: 1}]}

  - name: gradients vanish in one layer or in all, but not in a layer that starts at zero
    interval: 1m
    input_series:
      - {series: 'quadriga_train_grad_norm{job_id="one"}', values: 2x20}
      - {series: 'quadriga_train_layer_grad_norm{job_id="one", layer="first"}', values: 1e-9x20}
      - {series: 'quadriga_train_layer_grad_norm{job_id="one", layer="last"}', values: 2x20}
      - {series: 'quadriga_train_grad_norm{job_id="all"}', values: 0x20}
      - {series: 'quadriga_train_grad_norm{job_id="well"}', values: 1e-3x20}
      - {series: 'quadriga_train_layer_grad_norm{job_id="well", layer="first"}', values: 0 1e-7x19}
      - {series: 'quadriga_train_grad_norm{job_id="queued"}', values: 0x20}
      - {series: 'quadriga_job_devices{job_id="one"}', values: 8x20}
      - {series: 'quadriga_job_devices{job_id="all"}', values: 8x20}
      - {series: 'quadriga_job_devices{job_id="well"}', values: 8x20}
      - {series: 'quadriga_job_devices{job_id="queued"}', values: 0x20}
    promql_expr_test:
      - expr: &vanishing sum by (job_id) (ALERTS{alertname="QuadrigaVanishingGradients", alertstate="firing"})
        eval_time: 9m
      - expr: *vanishing
        eval_time: 10m
        exp_samples: [{labels: '{job_id="all"}', value: 1}, {labels: '{job_id="one"}', value: 1}]

  - name: a job stalls with or without a first step, and a takeover does not reset the clock
    interval: 1m
    input_series:
      - {series: 'quadriga_job_devices{job_id="stuck", instance="old"}', values: 8x9 stale}
      - {series: 'quadriga_job_devices{job_id="stuck", instance="new"}', values: _x10 8x20}
      - {series: 'quadriga_train_steps_per_second{job_id="stuck"}', values: 3 0x30}
      - {series: 'quadriga_job_devices{job_id="loading"}', values: 8x30}
      - {series: 'quadriga_job_devices{job_id="slow"}', values: 8x30}
      - {series: 'quadriga_train_steps_per_second{job_id="slow"}', values: 0x10 0.001x20}
      - {series: 'quadriga_job_devices{job_id="queued"}', values: 0x30}
      - {series: 'quadriga_train_steps_per_second{job_id="queued"}', values: 0x30}
    promql_expr_test:
      - expr: &stalled sum by (job_id) (ALERTS{alertname="QuadrigaJobStalled", alertstate="firing"})
        eval_time: 14m
      - expr: *stalled
        eval_time: 16m
        exp_samples: [{labels: '{job_id="loading"}', value: 1}, {labels: '{job_id="stuck"}', value: 1}]

  - name: restarts add up over their causes, even before the first scrape, but giving way is none
    interval: 1m
    input_series:
      - {series: 'quadriga_job_restarts_total{job_id="mixed", cause="crashed"}', values: 0x20 1 2x40}
      - {series: 'quadriga_job_restarts_total{job_id="mixed", cause="host_fault"}', values: _x23 1x40}
      - {series: 'quadriga_job_restarts_total{job_id="quick", cause="crashed"}', values: _x23 4x40}
      - {series: 'quadriga_job_restarts_total{job_id="spot", cause="preempted"}', values: 0+1x60}
      - {series: 'quadriga_job_restarts_total{job_id="rare", cause="hung"}', values: 0x9 1x9 2x9 3x30}
    promql_expr_test:
      - expr: &loop sum by (job_id) (ALERTS{alertname="QuadrigaRestartLoop", alertstate="firing"})
        eval_time: 22m
      - expr: *loop
        eval_time: 31m
        exp_samples: [{labels: '{job_id="mixed"}', value: 1}, {labels: '{job_id="quick"}', value: 1}]
      - {expr: *loop, eval_time: 40m}

  - name: old restarts are not news after an outage and a takeover
    interval: 1m
    input_series:
      - {series: 'quadriga_job_restarts_total{job_id="a", cause="hung", instance="old"}', values: 9x29 stale}
      - {series: 'quadriga_job_restarts_total{job_id="a", cause="hung", instance="new"}', values: _x50 9x20}
    promql_expr_test:
      - {expr: *loop, eval_time: 55m}

  - name: a checkpoint is old after an hour of training, not after an hour in the queue
    interval: 1m
    input_series:
      - {series: 'quadriga_attempt_start_timestamp_seconds{job_id="never"}', values: 0x90}
      - {series: 'quadriga_attempt_start_timestamp_seconds{job_id="once"}', values: 0x90}
      - {series: 'quadriga_checkpoint_timestamp_seconds{job_id="once"}', values: _x10 600x80}
      - {series: 'quadriga_attempt_start_timestamp_seconds{job_id="often"}', values: 0x90}
      - {series: 'quadriga_checkpoint_timestamp_seconds{job_id="often"}', values: _x30 1800x60}
      - {series: 'quadriga_attempt_start_timestamp_seconds{job_id="resumed"}', values: _x70 4200x20}
      - {series: 'quadriga_checkpoint_timestamp_seconds{job_id="resumed"}', values: 0x90}
    promql_expr_test:
      - expr: &old sum by (job_id) (ALERTS{alertname="QuadrigaCheckpointOld", alertstate="firing"})
        eval_time: 60m
      - expr: *old
        eval_time: 80m
        exp_samples: [{labels: '{job_id="never"}', value: 1}, {labels: '{job_id="once"}', value: 1}]

  - name: goodput is low by the last hour, and the queue does not count against it
    interval: 1m
    input_series:
      - {series: 'quadriga_job_spent_seconds{job_id="starved", use="steps"}', values: 900000+20x90}
      - {series: 'quadriga_job_spent_seconds{job_id="starved", use="data"}', values: 0+40x90}
      - {series: 'quadriga_job_spent_seconds{job_id="mended", use="steps"}', values: 0+50x90}
      - {series: 'quadriga_job_spent_seconds{job_id="mended", use="data"}', values: 900000+10x90}
      - {series: 'quadriga_job_spent_seconds{job_id="waited", use="startup"}', values: 30x90}
      - {series: 'quadriga_job_spent_seconds{job_id="waited", use="waiting"}', values: 0+60x55 3300x35}
      - {series: 'quadriga_job_devices{job_id="starved"}', values: 8x90}
      - {series: 'quadriga_job_devices{job_id="mended"}', values: 8x90}
      - {series: 'quadriga_job_devices{job_id="waited"}', values: 0x55 8x35}
    promql_expr_test:
      - expr: &goodput sum by (job_id) (ALERTS{alertname="QuadrigaLowGoodput", alertstate="firing"})
        eval_time: 65m
      - {expr: *goodput, eval_time: 70m, exp_samples: [{labels: '{job_id="starved"}', value: 1}]}

  - name: a worker is lost unless it is back within two minutes
    interval: 1m
    input_series:
      - {series: 'quadriga_silent_worker_timestamp_seconds{worker="dead"}', values: _x5 280x10}
      - {series: 'quadriga_silent_worker_timestamp_seconds{worker="back"}', values: _x5 280 280 stale}
    promql_expr_test:
      - expr: &lost sum by (worker) (ALERTS{alertname="QuadrigaWorkerLost", alertstate="firing"})
        eval_time: 6m
      - {expr: *lost, eval_time: 7m, exp_samples: [{labels: '{worker="dead"}', value: 1}]}

  - name: a worker that cannot confine alerts until it is gone
    interval: 1m
    input_series:
      - {series: quadriga_unconfined_workers, values: 0x4 1x4 0x4}
    promql_expr_test:
      - expr: &unconfined sum(ALERTS{alertname="QuadrigaWorkerUnconfined", alertstate="firing"})
        eval_time: 4m
      - {expr: *unconfined, eval_time: 8m, exp_samples: [{labels: "{}", value: 1}]}
      - {expr: *unconfined, eval_time: 11m}

  - name: a queue that moves is not starved, and one that stands still is
    interval: 1m
    input_series:
      - {series: quadriga_queue_oldest_timestamp_seconds, values: 0+60x90 5400x90}
    promql_expr_test:
      - expr: &starved sum(ALERTS{alertname="QuadrigaQueueStarved", alertstate="firing"})
        eval_time: 150m
      - {expr: *starved, eval_time: 160m, exp_samples: [{labels: "{}", value: 1}]}

  - name: a takeover is quiet, but standbys alone or no scrape at all are not
    interval: 1m
    input_series:
      - {series: 'quadriga_leader{instance="a"}', values: 1x4 stale}
      - {series: 'quadriga_leader{instance="b"}', values: 0x5 1x4 0x9 stale}
    promql_expr_test:
      - expr: &leaderless sum(ALERTS{alertname="QuadrigaNoCoordinator", alertstate="firing"})
        eval_time: 5m
      - {expr: *leaderless, eval_time: 10m}
      - {expr: *leaderless, eval_time: 15m, exp_samples: [{labels: "{}", value: 1}]}
      - {expr: *leaderless, eval_time: 30m, exp_samples: [{labels: "{}", value: 1}]}
