# The detector of Petrova et al., section 6.2, exactly: one view, three features, an unconstrained
# net, and a fresh draw for every window. It flags one window in twenty, so it is for study.
phi: 0.05
incidents_per_day: null
draw: window
baseline_multiple: null
views:
  - name: domain-20s
    key: domain
    seconds: 20
    features: [length, entropy, special]
    reward: [length, entropy]
