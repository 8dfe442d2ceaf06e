import { execFileSync } from 'node:child_process';
import t from 'tap';
import { parseConfig, formatConfig } from '../../../../src/policy/git/config.ts';

const listGitSettings = (input) =>
  execFileSync('git', ['config', '-f', '-', '-lz'], { input, cwd: '/', encoding: 'utf8' });

t.test('formatConfig(parseConfig(text).settings) gives the same git config listing as the text', async (t) => {
  for (const text of [
    '[core]\n\tbare\n\tEditor = vi ; comment\n',
    '# a\r\n[Core] hooksPath = "a b" # c\r\n',
    '[remote "A \\"b\\\\"]\nurl = a\\\n  b\n[branch.Main]\nremote = "  x;#"\n',
    '[a]\nb = "x\\ty\\n" z\nc =\nd = é\n',
  ]) {
    const { settings, isValid } = parseConfig(text);
    t.ok(isValid);
    t.equal(listGitSettings(formatConfig(settings)), listGitSettings(text), JSON.stringify(text));
  }
});
