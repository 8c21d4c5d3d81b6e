groups:
  - name: chipnode
    rules:
      - record: sensor:chipnode_chips:rate5m
        expr: sum without (outcome) (rate(chipnode_chips_total[5m]))

      # The denominator excludes late and invalid chips, which carry no information about the scene.
      - record: sensor:chipnode_cannot_recognize:ratio5m
        expr: |
          sum without (outcome) (rate(chipnode_chips_total{outcome="cannot_recognize"}[5m]))
          / sum without (outcome) (rate(chipnode_chips_total{outcome=~"recognized|cannot_recognize"}[5m]))

      - alert: ChipnodeDown
        expr: up{job="chipnode"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The node at {{ $labels.instance }} does not respond. Check its log."

      - alert: ChipnodeProblem
        expr: chipnode_problems > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "The node at {{ $labels.instance }} reports a problem. Read its log or its console."

      # A restart clears a node's sensor series, so a sensor that has not reappeared since is also stale.
      - alert: ChipnodeFeedStale
        expr: |
          chipnode_silent_seconds > 60
          or (last_over_time(chipnode_silent_seconds[1h]) unless chipnode_silent_seconds)
            and on (job, instance) up == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "No chips received from {{ $labels.sensor }}. Check the feed, its link and its keys."

      - alert: ChipnodeLate
        expr: |
          sum without (outcome) (rate(chipnode_chips_total{outcome="late"}[5m]))
          / sensor:chipnode_chips:rate5m > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of the chips of {{ $labels.sensor }} are late. Raise the budget, or add a node."

      - alert: ChipnodeLoss
        expr: |
          rate(chipnode_lost_total[5m])
          / (rate(chipnode_lost_total[5m]) + sensor:chipnode_chips:rate5m) > 0.001
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Over 0.1% of the chips of {{ $labels.sensor }} were lost. Check the link and the feed."

      # The baseline is the sensor's previous hour: a high rejection rate is normal where most chips are clutter.
      - alert: ChipnodeCannotRecognizeJump
        expr: |
          sensor:chipnode_cannot_recognize:ratio5m
          - sum without (outcome) (rate(chipnode_chips_total{outcome="cannot_recognize"}[1h] offset 15m))
          / sum without (outcome) (rate(chipnode_chips_total{outcome=~"recognized|cannot_recognize"}[1h] offset 15m))
          > 0.2
          and sensor:chipnode_chips:rate5m * 300 >= 30
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The rejection rate of {{ $labels.sensor }} has risen sharply. Inspect a sample of its chips."
