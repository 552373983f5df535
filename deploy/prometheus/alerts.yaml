# Each rule drops `instance`, so an alert stays the same alert when a standby takes over.
# A job's series outlive it by five minutes, so most rules ask whether it still holds devices.
# A sweep tries bad settings on purpose, so sweep_id="" keeps its trials out of the training rules.
groups:
  - name: quadriga-training
    rules:
      - alert: QuadrigaNonFiniteLoss
        # It tests a timestamp, because the job may skip the step, or fail, between two scrapes.
        expr: |
          time() - max by (job_id, job_name) (
            quadriga_train_non_finite_timestamp_seconds{sweep_id=""}
          ) < 600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job_name }} had a NaN or infinite loss or gradient."
          description: >-
            `quadriga status {{ $labels.job_id }}` shows the step, and `quadriga explain` names
            the examples and the layer.

      - alert: QuadrigaExplodingGradients
        # One spike shows in the peak for about a minute, which is too short to fire.
        expr: |
          max by (job_id, job_name) (quadriga_train_grad_norm_max)
            > 10 * max by (job_id, job_name) (
              quantile_over_time(0.5, quadriga_train_grad_norm_max[30m] offset 5m)
            )
          and on (job_id) quadriga_job_devices{sweep_id=""} > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "The gradient norm of {{ $labels.job_name }} is over ten times its usual peak."
          description: Lower the learning rate, lengthen the warm-up, or set optimizer.clip_norm.

      - alert: QuadrigaVanishingGradients
        expr: |
          (
            min by (job_id, job_name) (quadriga_train_layer_grad_norm)
              < 1e-6 * max by (job_id, job_name) (quadriga_train_grad_norm)
            or max by (job_id, job_name) (quadriga_train_grad_norm) < 1e-8
          )
          and on (job_id) quadriga_job_devices{sweep_id=""} > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Almost no gradient reaches {{ $labels.job_name }}, or one of its layers."
          description: >-
            Find the layer on the job's dashboard. Check its initialisation, and look for
            saturated or dead activations after it.

  - name: quadriga-jobs
    rules:
      - alert: QuadrigaJobStalled
        expr: |
          max by (job_id, job_name) (quadriga_job_devices) > 0
          unless on (job_id) quadriga_train_steps_per_second > 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job_name }} has held devices for 15 minutes without a step."
          description: >-
            `quadriga logs {{ $labels.job_id }}` shows whether it loads, compiles, evaluates or
            waits for storage. If it hangs, lower hang_timeout_seconds.

      - alert: QuadrigaRestartLoop
        # increase() would miss the restarts before a series' first scrape.
        expr: |
          sum by (job_id, job_name) (
            max by (job_id, job_name, cause) (
              quadriga_job_restarts_total{cause!~"preempted|drained|stopped|resized"}
            )
            - (
              max by (job_id, job_name, cause) (
                last_over_time(quadriga_job_restarts_total[1h] offset 15m)
              )
              or 0 * max by (job_id, job_name, cause) (quadriga_job_restarts_total)
            )
          ) >= 3
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job_name }} failed and restarted {{ $value }} times in 15 minutes."
          description: >-
            `quadriga status {{ $labels.job_id }}` gives each attempt's cause. If they name one
            worker, drain it.

      - alert: QuadrigaCheckpointOld
        # Counted from the attempt's start too: a job may have no checkpoint, or have just resumed.
        expr: |
          time() - max by (job_id, job_name) (quadriga_attempt_start_timestamp_seconds) > 3600
          unless on (job_id) time() - quadriga_checkpoint_timestamp_seconds <= 3600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A failure would cost {{ $labels.job_name }} more than an hour of work."
          description: >-
            Lower checkpoint.every, or leave it out so that the job saves by time. Check that the
            checkpoint storage answers.

      - alert: QuadrigaLowGoodput
        # Only the last hour counts, without time in the queue, where a job wastes no device.
        expr: |
          sum by (job_id, job_name) (quadriga_job_spent_seconds{use!~"steps|waiting"})
            - sum by (job_id, job_name) (quadriga_job_spent_seconds{use!~"steps|waiting"} offset 1h)
            > 1800
          and on (job_id) quadriga_job_devices > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job_name }} spent over half of the last hour on other things than steps."
          description: >-
            "Where the time went" on the job's dashboard names the cost. Speed up the data, or
            evaluate or save less often.

  - name: quadriga-cluster
    rules:
      - alert: QuadrigaWorkerLost
        expr: max by (worker) (quadriga_silent_worker_timestamp_seconds)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Worker {{ $labels.worker }} has fallen silent."
          description: >-
            Check the host, its agent and its network. `quadriga drain {{ $labels.worker }}` ends
            this alert, and keeps jobs off the worker if it returns.

      - alert: QuadrigaWorkerUnconfined
        expr: max(quadriga_unconfined_workers) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "A worker cannot keep one user's jobs from another's files and secrets."
          description: >-
            The Workers page names it and says why. Give its host a kernel with Landlock, or drain
            it.

      - alert: QuadrigaQueueStarved
        expr: time() - min(quadriga_queue_oldest_timestamp_seconds) > 3600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A job has waited in the queue for more than an hour."
          description: >-
            `quadriga list` finds it, and `quadriga status` says why it waits. Add the workers that
            it needs, or submit it with a higher priority or fewer devices.

      - alert: QuadrigaNoCoordinator
        expr: absent(quadriga_leader == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No coordinator is serving. Running jobs go on, but none starts or restarts."
          description: >-
            Check the coordinator's log and its database. If it is well, Prometheus's targets page
            says why the scrape fails.
