about: Ordinary look-ups open nothing.
origin: Real dig and Unbound, recorded by pcaps/make.py.
input: ../../../pcaps/ordinary.pcap
incidents:
  - count: 0
