about: A tunnel that uses no domain is charged to its client.
origin: Synthetic. 80 base32 names of one label in 8 s.
input: input.pcap
incidents:
  - count: 1
  - count: 1
    where: {dns.question.registered_domain: null, source.ip: 192.168.1.10}
