about: A dns2tcp tunnel opens one incident.
origin: Real dns2tcp, recorded by pcaps/make.py.
input: ../../../pcaps/dns2tcp.pcap
incidents:
  - count: 1
  - count: 1
    where: {dns.question.registered_domain: example.net, source.ip: 10.53.0.1}
