%YAML 1.1
---
# Suricata 7 doing nothing but parse DNS and count it.
stats: {enabled: yes, interval: 3600}
outputs:
  - stats: {enabled: yes, filename: stats.log, append: no, totals: yes, threads: no}
unix-command: {enabled: no}
# Nearly every query is a flow. With the default limits the table fills, and parsing stops unseen.
flow: {memcap: 2gb, hash-size: 262144}
flow-timeouts:
  udp: {new: 5, established: 5, emergency-new: 1, emergency-established: 1}
app-layer:
  protocols:
    dns:
      udp: {enabled: yes, detection-ports: {dp: 53}}
      tcp: {enabled: yes, detection-ports: {dp: 53}}
