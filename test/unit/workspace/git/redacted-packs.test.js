import { closeSync, readFileSync, writeFileSync } from 'node:fs';
import t from 'tap';
import { ObjectInventory } from '../../../../src/workspace/git/object-inventory.ts';
import { RedactedPacks } from '../../../../src/workspace/git/redacted-packs.ts';
import { tryLstat } from '../../../../src/os/paths.ts';
import { createRepository } from './fixtures.js';

for (const [format, usesOffsets] of [
  ['sha1', true],
  ['sha256', false],
]) {
  t.test(`a ${format} pack's copy omits an unstaged blob, and keeps the deltas against it valid`, async (t) => {
    const { runShell, gitDirectory, stateDirectory } = createRepository(t, format);
    runShell(`for n in 1000 1100 1200; do commit_file f "$(seq $n)"; done; (seq 1300; echo canary) >f; git add f
      git -c repack.useDeltaBaseOffset=${usesOffsets} repack -adfq; git reset -q`);
    const hiddenId = runShell('git hash-object f').trim();
    const packName = runShell('basename .git/objects/pack/*.pack').trim();
    const packPath = `${gitDirectory}/objects/pack/${packName}`;
    t.match(
      runShell(`git verify-pack -v ${packPath}`),
      new RegExp(` 1 ${hiddenId}$`, 'm'),
      'it is the base of a delta',
    );

    const inventoryFile = `${stateDirectory}/inventory.json`;
    await new ObjectInventory(inventoryFile).classifyNewObjects(gitDirectory, () => false);
    const { ids, indexHash } = new ObjectInventory(inventoryFile).getPack(packName, tryLstat(packPath));
    t.same(ids, [hiddenId]);

    const redaction = { packPath, indexHash, omittedIds: ids, unreadableIds: [] };
    const packs = new RedactedPacks();
    for (const extension of ['pack', 'idx']) {
      const fd = await packs.openCopy(redaction, extension);
      writeFileSync(`${stateDirectory}/copy.${extension}`, readFileSync(fd));
      closeSync(fd);
    }
    await t.rejects(packs.openCopy({ ...redaction, indexHash: '0' }, 'pack'), /its index was removed or changed/);
    runShell(`rm -f .git/objects/pack/*; cp ${stateDirectory}/copy.* .git/objects/pack
      git index-pack --verify .git/objects/pack/copy.pack; git fsck --strict`);
    t.notMatch(runShell('git cat-file --batch-all-objects --batch'), 'canary');
    t.match(runShell('git show HEAD~2:f'), /\n1000\n?$/);
  });
}
