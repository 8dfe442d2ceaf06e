import { join } from 'node:path';
import t from 'tap';
import { allowAllPaths, runBash, prepareStage, snapshotTree, createWithholdFilter } from '../../support/overlay.js';

t.test('git apply of the diff produces the same tree as apply', async (t) => {
  const { stage, runOnHost, rootDirectory, workspace } = await prepareStage(
    t,
    `mkdir d; seq 100 >long; printf old >no-newline; printf 'a\\r\\nb\\r\\n' >crlf; touch empty; ln -s long link
     for f in removed tool both to-link to-dir d/a 'with space'; do echo 1 >"$f"; done; ln -s long to-file`,
    `sed -i '3d;50s/$/ é/;$a end' long; printf new >no-newline; printf 'a\\r\\nc\\r\\n' >crlf; chmod +x tool both
     rm -r removed empty d to-file to-dir; ln -sf tool link; ln -sf tool to-link; mkdir to-dir; touch new-empty
     for f in both d to-file to-dir/a 'with space' 'q"\\' $'new\\nline' $'\\xff' é -; do echo '-- 2' >"./$f"; done`,
  );
  const patch = await stage.diff(undefined, allowAllPaths);
  runOnHost('cp -a . ../copy');
  runBash(join(rootDirectory, 'copy'), 'git apply --whitespace=nowarn', Buffer.from(patch));
  await stage.apply(undefined, allowAllPaths);
  t.strictSame(snapshotTree(join(rootDirectory, 'copy')), snapshotTree(workspace));
  t.match(patch, '@@ -1,6 +1,5 @@\n 1\n 2\n-3\n 4\n');
});

t.test('diff marks binary files, and lists changes that a patch cannot express as comments', async (t) => {
  const jobScript = "head -c 3000000 /dev/zero >binary; printf '\\xe9' >latin; mkdir empty; chmod 600 mode";
  const { stage } = await prepareStage(t, 'touch mode', jobScript);
  t.strictSame((await stage.diff(undefined, allowAllPaths)).split('\n'), [
    ...['# empty: empty directory added', '# mode: mode 644 becomes 600'],
    ...['diff --git a/binary b/binary', 'new file mode 100644', 'Binary files /dev/null and b/binary differ'],
    ...['diff --git a/latin b/latin', 'new file mode 100644', 'Binary files /dev/null and b/latin differ', ''],
  ]);
});

t.test('diff omits the content of a withheld file, and shows replacement content', async (t) => {
  const { stage } = await prepareStage(t, 'mkdir d; echo canary | tee .env >d/.env', 'rm -r d; echo more >>.env');
  t.match(await stage.diff(undefined, allowAllPaths), 'canary');
  const filteredPatch = await stage.diff(undefined, createWithholdFilter(/\.env$/));
  t.equal(filteredPatch, '# .env: withheld, not shown\n# d/.env: withheld, not shown\n');
  t.match(await stage.diff(['.env'], () => ({ content: Buffer.from('clean\n') })), '-canary\n+clean\n');
});

t.test('diff names the files that exceed the size limit of a file or of the patch', async (t) => {
  const jobScript = 'seq 500000 >large; mkdir many; for n in 1 2 3 4 5; do seq 280000 >many/$n; done';
  const { stage } = await prepareStage(t, '', jobScript);
  const patch = await stage.diff(undefined, allowAllPaths);
  t.strictSame(patch.match(/^#.*/gm), [
    '# large: text file larger than 2MB, not shown',
    '# many/4: beyond the patch limit of 8MB, not shown',
    '# many/5: beyond the patch limit of 8MB, not shown',
  ]);
  t.equal(patch.match(/^diff /gm).length, 3);
  t.ok((await stage.diff(['many/5'], allowAllPaths)).endsWith('+280000\n'));
});
