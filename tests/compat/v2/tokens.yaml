# Who may call this server.
backend: c41e07d95ab3f628
website:
  token: 7fa2d0c68e1b5349
  rate: 60/minute
