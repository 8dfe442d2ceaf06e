# Three principals on one daemon. Copy this directory to ~/.config/cordon, then:
#
#   export CORDON_TOKEN=$(cordon token create operator)
#   cordon secret set BILLING_KEY
#   cordon token create partner --expires 30d
#   cordon token create billing

principals:
  # May run any command on the reports, read-only.
  partner:
    policies: [read-only]
    workspaces: [/srv/reports]
    rateLimit: { requests: 60, per: 1m }
    concurrency: 2

  # May call only these declared tools, whose policy allows two hosts.
  billing:
    declaredToolsOnly: true
    tools: [show-invoice, send-invoice]
    secrets: [BILLING_KEY]
    budget: { runs: 500, cost: 2, per: day }

  operator:
    roles: [owner]

tools:
  show-invoice:
    description: Read one invoice
    arguments:
      properties: { id: { type: string, pattern: '^[0-9]{1,12}$' } }
      required: [id]
    argv: [sh, -c, 'curl -sS -H "Authorization: Bearer $BILLING_KEY" "$INVOICES/invoices/$1"', sh, '{{id}}']
    policy: billing
    sideEffects: none

  # It has side effects, so each call needs the operator's approval.
  send-invoice:
    description: Mail one invoice to its customer
    arguments:
      properties:
        id: { type: string, pattern: '^[0-9]{1,12}$' }
        note: { type: string, maxLength: 200, default: '' }
      required: [id]
    argv: [sh, -c, 'curl -sS --data-urlencode "note=$2" "$MAIL/send/$1"', sh, '{{id}}', '{{note}}']
    policy: billing
    cost: 1

approvals:
  timeout: 10m
