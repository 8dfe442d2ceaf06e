import t from 'tap';
import { createDotenvStandIn, redactSettings, restoreCredentials } from '../../../../src/workspace/rules/stand-ins.ts';

const TOKEN = 'canary7f3a';
const NPMRC = `@a:registry=https://example.com/\n//example.com/:_authToken=${TOKEN}\nignore-scripts=true\n`;
const YARNRC = `npmScopes:\n  a:\n    npmRegistryServer: https://example.com\n    npmAuthToken: >\n      ${TOKEN}\nnodeLinker: pnp\n`;

t.test('createDotenvStandIn returns the variable names without values or comments', async (t) => {
  const text = `# ${TOKEN}\r\nexport API_KEY=${TOKEN}\r\nKEY="a\n${TOKEN}"\n${TOKEN}\nYWJj${TOKEN}==\n`;
  t.equal(createDotenvStandIn(text), '# Cordon hides the values in this file from jobs.\n# API_KEY=\n# KEY=\n');
});

t.test('redactSettings removes only the credentials', async (t) => {
  t.equal(
    redactSettings(NPMRC),
    '@a:registry=https://example.com/\n# Cordon hides credential 2\nignore-scripts=true\n',
  );
  t.match(redactSettings(YARNRC), /example\.com\n {4}# Cordon hides credential 4\nnodeLinker: pnp\n$/);
  t.equal(redactSettings(`registry=https://u:${TOKEN}@example.com/`), 'registry=https://example.com/');
  const variableReferenceText = '//example.com/:_authToken=${NPM_TOKEN}\nalways-auth=true\n';
  t.equal(redactSettings(variableReferenceText), variableReferenceText);
});

t.test("restoreCredentials reinserts the host's credentials, even if the edit removed the comments", async (t) => {
  for (const text of [NPMRC, YARNRC]) {
    t.equal(restoreCredentials(text, `${redactSettings(text)}b\n`), `${text}b\n`);
    const restoredText = restoreCredentials(text, redactSettings(text).replace(/^ *#.*\n/gm, ''));
    t.strictSame(restoredText.split('\n').sort(), text.split('\n').sort());
  }
  t.equal(restoreCredentials(YARNRC, 'nodeLinker: pnp\n'), undefined, 'a credential whose parent key was removed');
});
