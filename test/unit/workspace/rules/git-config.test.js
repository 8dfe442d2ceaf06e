import t from 'tap';
import { mergeGitConfig, redactGitConfig } from '../../../../src/workspace/rules/git-config.ts';

const TOKEN = 'canary7f3a';
const HOST_CONFIG = `# comment\n[core]\n\tpager = less\n[remote "origin"]\n\turl = https://user:${TOKEN}@example.com/a.git\n`;

/** Applies `edit` to the redacted config, and merges the result into `hostText`. */
function mergeEdit(hostText, edit, quarantinedText = '') {
  const baseText = redactGitConfig(hostText) + quarantinedText;
  return mergeGitConfig({ hostText, quarantinedText, baseText, editedText: edit(baseText) }, () => false);
}

t.test('redactGitConfig removes credentials, and leaves a config with no credentials unchanged', async (t) => {
  t.equal(redactGitConfig('# comment\n[core]\n  bare=false\n'), '# comment\n[core]\n  bare=false\n');
  t.match(redactGitConfig(HOST_CONFIG), 'https://example.com/a.git');
  for (const text of [
    HOST_CONFIG,
    `[remote "o"]\nurl = https://${TOKEN}@example.com/a\n`,
    `[http "https://example.com/"]\nextraheader = AUTHORIZATION: basic ${TOKEN}\n`,
    `[url "https://x:${TOKEN}@example.com/"]\ninsteadOf = https://example.com/\n`,
    `[github]\ntoken = ${TOKEN}\n`,
  ])
    t.notMatch(redactGitConfig(text), TOKEN, text);
});

t.test("mergeGitConfig appends a safe setting, and preserves the host's comments and credentials", async (t) => {
  t.strictSame(
    mergeEdit(HOST_CONFIG, (text) => `${text}[branch "a"]\nremote = origin\n`),
    {
      hostText: `${HOST_CONFIG}[branch "a"]\n\tremote = origin\n`,
      quarantinedText: '',
      withheldKeys: [],
      unremovedKeys: [],
    },
  );
});

t.test('mergeGitConfig withholds a setting or a URL that could run a command', async (t) => {
  const getWithheldKeys = (addition) => mergeEdit('', () => addition).withheldKeys;
  for (const url of ['https://example.com/a', 'git@example.com:a', '../a', 'ssh://[::1]/a'])
    t.strictSame(getWithheldKeys(`[remote "o"]\nurl = ${url}\n`), [], url);
  for (const url of ['ext::sh', '-oProxyCommand=a', 'helper://a', 'ssh://-a'])
    t.strictSame(getWithheldKeys(`[remote "o"]\nurl = ${url}\n`), ['remote.*.url'], url);
  t.strictSame(getWithheldKeys('[core]\nworktree = /\nPAGER = a\n'), ['core.worktree', 'core.pager']);
});

t.test("mergeGitConfig does not remove or redirect the user's unsafe settings and credentials", async (t) => {
  t.has(
    mergeEdit(HOST_CONFIG, () => ''),
    { hostText: HOST_CONFIG, withheldKeys: ['core.pager', 'remote.*.url'] },
  );
  t.has(
    mergeEdit(HOST_CONFIG, (text) => text.replace('example.com', 'example.org')),
    { hostText: HOST_CONFIG },
  );
});

t.test('mergeGitConfig removes a quarantined setting that the edit deletes', async (t) => {
  t.has(
    mergeEdit('', () => '', '[alias]\n\ta = b\n'),
    { hostText: '', quarantinedText: '' },
  );
});

t.test('mergeGitConfig returns undefined for an invalid edit', async (t) => {
  t.equal(
    mergeEdit(HOST_CONFIG, (text) => `${text}]`),
    undefined,
  );
});
