# Grants no files and allows two hosts. The job gets a placeholder, which the gateway replaces for one host only.
extends: sealed
network:
  allow: ['invoices.example.com:443', 'mail.example.com:443']
secrets:
  BILLING_KEY: { hosts: ['invoices.example.com:443'] }
env:
  set:
    INVOICES: https://invoices.example.com:443
    MAIL: https://mail.example.com:443
