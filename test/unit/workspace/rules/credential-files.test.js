import { generateKeyPairSync } from 'node:crypto';
import t from 'tap';
import { isCredentialContent } from '../../../../src/workspace/rules/credential-files.ts';

const { privateKey, publicKey } = generateKeyPairSync('ed25519');
const privatePem = privateKey.export({ type: 'pkcs8', format: 'pem' });

t.test('isCredentialContent returns true for a private key in PEM or inside JSON', async (t) => {
  for (const text of [privatePem, privatePem.replaceAll('\n', '\r\n'), JSON.stringify({ private_key: privatePem })])
    t.ok(isCredentialContent(Buffer.from(text)));
});

t.test('isCredentialContent returns false for a public key, a key header in code and an example key', async (t) => {
  for (const text of [
    publicKey.export({ type: 'spki', format: 'pem' }),
    "export const isKey = (text) => text.startsWith('-----BEGIN PRIVATE KEY-----') && text.endsWith('-----END PRIVATE KEY-----');",
    'Set aws_access_key_id = AKIAIOSFODNN7EXAMPLE in the credentials file.',
  ])
    t.notOk(isCredentialContent(Buffer.from(text)), text);
});

t.test('isCredentialContent returns true for a dotenv file only if it sets a credential to a literal', async (t) => {
  for (const [text, expected] of [
    ['# database\nPORT=80\nDB_PASSWORD=hunter2\n', true],
    ['\ufeffPORT=80\r\n\r\nexport API_KEY="a b"\r\n', true],
    ['DATABASE_URL=postgres://app:hunter2@localhost/app\n', true],
    ['DATABASE_URL=postgres://localhost/app\nPUBLIC_KEY=name\nUSE_AUTH=true\n', false],
    ...['STRIPE_KEY', 'DB_PASS', 'MYSQL_PWD', 'SENTRY_DSN'].map((name) => [`PORT=80\n${name}=hunter2\n`, true]),
    ['DB_PASSWORD=\nAPI_TOKEN=$CI_TOKEN\nAPI_KEY=<your key>\n# APP_SECRET=hunter2\n', false],
    ['#!/bin/sh\nDB_PASSWORD=hunter2\nexec ./server\n', false],
  ])
    t.equal(isCredentialContent(Buffer.from(text)), expected, JSON.stringify(text));
});
