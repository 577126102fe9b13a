about: Data in EDNS options is charged to the client.
origin: Synthetic. One name, 20 times, with 200 random bytes in an option.
input: input.pcap
incidents:
  - count: 1
  - count: 1
    where: {dns.question.registered_domain: null, source.ip: 192.168.1.10}
