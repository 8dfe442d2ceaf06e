import { readdirSync, writeFileSync } from 'node:fs';
import t from 'tap';
import { isRecentlyChanged, tryLstat } from '../../../../src/os/paths.ts';
import { CommitProvenance } from '../../../../src/workspace/git/provenance.ts';
import { SecretObjects } from '../../../../src/workspace/git/secret-objects.ts';
import { waitUntil } from '../../../support/daemon.js';
import { createRepository } from './fixtures.js';

const criteria = {
  classifyPath: (path) => (path.endsWith('.env') ? 'hidden' : 'inspected'),
  hasCredential: (content, committedContent) => content.includes('key') && !committedContent?.includes('key'),
  isJobContent: (content) => content.toString() === 'job',
};

function createFixture(t, objectFormat) {
  const fixture = createRepository(t, objectFormat);
  const provenance = new CommitProvenance(fixture.stateDirectory);
  const secretObjects = new SecretObjects(fixture.stateDirectory, provenance);
  /** Returns each listed blob as `path=content`, and the staged paths. */
  const listSecrets = (instance = secretObjects) => {
    const { objectIds, stagedPaths } = instance.list(fixture.repository, criteria);
    const objects = [...objectIds].map(([id, path]) => `${path}=${fixture.runShell(`git cat-file blob ${id}`)}`);
    return { objects: objects.sort(), staged: [...stagedPaths] };
  };
  return { ...fixture, provenance, secretObjects, listSecrets };
}

for (const format of ['sha1', 'sha256']) {
  t.test(`list finds the ${format} secrets of the index, every stash entry and linked worktrees`, async (t) => {
    const { runShell, listSecrets } = createFixture(t, format);
    runShell(`commit_file tracked.env committed; commit_file example template; mkdir d
        printf index > d/.env; git add d; printf worktree > d/.env; printf untracked > u.env; git stash -qu
        printf modified > tracked.env; git stash -q
        git worktree add -q ../w; printf linked > ../w/w.env; git -C ../w add .
        printf staged > .env; printf job > job.env; printf plain > plain; touch empty.env; cp example copy.env; git add .`);
    t.same(listSecrets(), {
      objects: [
        '.env=staged',
        'd/.env=index',
        'd/.env=worktree',
        'tracked.env=modified',
        'u.env=untracked',
        'w.env=linked',
      ],
      staged: ['.env'],
    });
  });
}

t.test('list keeps a blob id after a job commits it, and drops it after the user commits it', async (t) => {
  const { runShell, listSecrets, provenance, gitDirectory, stateDirectory } = createFixture(t);
  runShell('commit_file f 1; printf stashed > s.env; git add .; git stash -q; printf staged > .env; git add .');
  const objects = ['.env=staged', 's.env=stashed'];
  t.same(listSecrets(), { objects, staged: ['.env'] });
  {
    using windows = new DisposableStack();
    windows.use(provenance.beginRefWrites(gitDirectory));
    runShell('git commit -qm job; git branch exposed stash; git stash drop -q');
    t.same(listSecrets(), { objects, staged: ['.env'] });
  }
  runShell('commit_file f 2; git rm -q --cached .env');
  t.same(listSecrets(new SecretObjects(stateDirectory, new CommitProvenance(stateDirectory))), { objects, staged: [] });
  runShell('git checkout -qb side; commit_file s.env stashed; git checkout -qf main');
  t.same(listSecrets().objects, ['.env=staged']);
});

t.test('list finds a staged or stashed credential of any name, unless HEAD has it', async (t) => {
  const { runShell, listSecrets } = createFixture(t);
  runShell(`commit_file fixture key1; commit_file edited key2; printf key3 > stashed; git stash -qu; git gc -q
      printf key4 > staged; printf ' and text' >> edited; printf text > plain; git add .`);
  t.same(listSecrets(), { objects: ['staged=key4', 'stashed=key3'], staged: ['staged'] });
});

t.test('list caches its result until the index changes, and throws for a corrupt record', async (t) => {
  const { runShell, secretObjects, repository, listSecrets, stateDirectory } = createFixture(t);
  runShell('printf one > .env; git add .');
  await waitUntil(() => !isRecentlyChanged(tryLstat(`${repository.gitDirectory}/index`)));
  t.equal(secretObjects.list(repository, criteria), secretObjects.list(repository, criteria));
  runShell('printf two > .env; git add .');
  t.same(listSecrets().objects, ['.env=one', '.env=two']);
  const directory = `${stateDirectory}/secret-objects`;
  writeFileSync(`${directory}/${readdirSync(directory)[0]}`, '');
  runShell('git rm -q --cached .env');
  t.throws(listSecrets, /cannot be read/);
});
