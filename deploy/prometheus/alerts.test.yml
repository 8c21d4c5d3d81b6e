# promtool test rules deploy/prometheus/alerts.test.yml
# Each test has a faulty sensor and a healthy one, and lists every alert that fires.
rule_files: [alerts.yml]

tests:
  - name: a node that is down is not also a stale feed
    interval: 1m
    input_series:
      - { series: 'up{job="chipnode", instance="a"}', values: 1 1 0x10 }
      - { series: 'chipnode_silent_seconds{job="chipnode", instance="a", sensor="radar"}', values: 0 0 stale }
      - { series: 'chipnode_problems{job="chipnode", instance="b"}', values: 0 0 1x10 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname, sensor) (ALERTS{alertstate="firing"})', eval_time: 1m }
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="ChipnodeDown"}', value: 1 }
          - { labels: '{alertname="ChipnodeProblem"}', value: 1 }

  - name: one feed stops sending, and another does not reconnect after a restart
    interval: 1m
    input_series:
      - { series: 'up{job="chipnode", instance="a"}', values: 1x10 }
      - { series: 'chipnode_silent_seconds{job="chipnode", instance="a", sensor="healthy"}', values: 1 40 1x8 }
      - { series: 'chipnode_silent_seconds{job="chipnode", instance="a", sensor="silent"}', values: 1 1 1+60x8 }
      - { series: 'chipnode_silent_seconds{job="chipnode", instance="a", sensor="absent"}', values: 1 1 1 stale }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m }
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="ChipnodeFeedStale", sensor="silent"}', value: 1 }
          - { labels: '{alertname="ChipnodeFeedStale", sensor="absent"}', value: 1 }

  - name: a late rate of 2% fires, and 0.5% does not
    interval: 1m
    input_series:
      - { series: 'chipnode_chips_total{sensor="slow", outcome="recognized"}', values: 0+980x20 }
      - { series: 'chipnode_chips_total{sensor="slow", outcome="late"}', values: 0+20x20 }
      - { series: 'chipnode_chips_total{sensor="healthy", outcome="recognized"}', values: 0+995x20 }
      - { series: 'chipnode_chips_total{sensor="healthy", outcome="late"}', values: 0+5x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 3m }
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="ChipnodeLate", sensor="slow"}', value: 1 }

  - name: a burst of loss alerts and then clears
    interval: 1m
    input_series:
      - { series: 'chipnode_chips_total{sensor="lossy", outcome="recognized"}', values: 0+1000x20 }
      - { series: 'chipnode_lost_total{sensor="lossy"}', values: 0x5 50x15 }
      - { series: 'chipnode_chips_total{sensor="healthy", outcome="recognized"}', values: 0+1000x20 }
      - { series: 'chipnode_lost_total{sensor="healthy"}', values: 0x5 1x15 }
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="ChipnodeLoss", sensor="lossy"}', value: 1 }
      - { expr: *firing, eval_time: 15m }

  - name: a rise in the rejection rate fires; a constant high rate or a small sample does not
    interval: 1m
    input_series:
      - { series: 'chipnode_chips_total{sensor="fogged", outcome="recognized"}', values: 0+95x80 7650+50x20 }
      - { series: 'chipnode_chips_total{sensor="fogged", outcome="cannot_recognize"}', values: 0+5x80 450+50x20 }
      - { series: 'chipnode_chips_total{sensor="clutter", outcome="recognized"}', values: 0+20x100 }
      - { series: 'chipnode_chips_total{sensor="clutter", outcome="cannot_recognize"}', values: 0+80x100 }
      - { series: 'chipnode_chips_total{sensor="sparse", outcome="recognized"}', values: 0+1x80 80x20 }
      - { series: 'chipnode_chips_total{sensor="sparse", outcome="cannot_recognize"}', values: 0x80 1+1x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 80m }
      - expr: *firing
        eval_time: 92m
        exp_samples:
          - { labels: '{alertname="ChipnodeCannotRecognizeJump", sensor="fogged"}', value: 1 }
