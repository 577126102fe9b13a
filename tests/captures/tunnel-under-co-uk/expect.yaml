about: A tunnel below a two-label suffix is charged to its owner.
origin: Synthetic. 80 base32 names in 8 s.
input: input.pcap
incidents:
  - count: 1
  - count: 1
    where: {dns.question.registered_domain: example.co.uk, source.ip: 192.168.1.10}
