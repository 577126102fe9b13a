about: An iodine tunnel opens one incident.
origin: Real iodine, recorded by pcaps/make.py.
input: ../../../pcaps/iodine.pcap
incidents:
  - count: 1
  - count: 1
    where: {dns.question.registered_domain: example.com, source.ip: 10.53.0.1}
