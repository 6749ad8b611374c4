#include "convert/export/folder.h"

#include <stdlib.h>

#include "base/path.h"

bool export_file_open(export_folder *folder, const char *name, file_draft *draft, sluice_error *error) {
    char *path = ARRAY_RESERVE(folder->files, folder->capacity, folder->count + 1)
                     ? path_join(folder->path, name)
                     : NULL;
    if (!path)
        return fail_memory(error);
    if (!draft_open(draft, path, error)) {
        free(path);
        return false;
    }
    folder->files[folder->count++] = path;
    return true;
}

bool export_file_close(export_folder *folder, file_draft *draft, bool is_whole, sluice_error *error) {
    sluice_error problem;
    if (draft_close_guarded(draft, is_whole, NULL, &problem))
        return true;
    if (draft->set_aside && folder->clash.status == SLUICE_OK)
        folder->clash = problem;
    /* What is under the name is ours only if the rename worked and then its flush failed. */
    if (!is_whole || draft->set_aside)
        free(folder->files[--folder->count]);
    return is_whole && (draft->set_aside || fail(error, problem.status, "%s", problem.message));
}

bool export_folder_close(export_folder *folder, bool is_whole, sluice_error *error) {
    for (size_t i = 0; i < folder->count; i++) {
        if (!is_whole)
            os_remove(folder->files[i], NULL);
        free(folder->files[i]);
    }
    free(folder->files);
    return is_whole && (folder->clash.status == SLUICE_OK ||
                        fail(error, folder->clash.status, "%s", folder->clash.message));
}
