# Who may call this server.
backend: 5d0c8e7b41f2a9c3
website:
  token: 9b1e47aa06d3c852
  rate: 60/minute
